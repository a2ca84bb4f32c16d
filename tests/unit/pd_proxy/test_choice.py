"""Which deployment gets a request: the numbered rules at the top of choice.py."""

import asyncio
from types import SimpleNamespace

import pytest

from pd_proxy.fleet.choice import choose
from proxy_core.errors import ProxyError
from registry import clock

pytestmark = pytest.mark.usefixtures("skipping_clock")


class Catalog:
    """The models of a deployment that has one engine. An engine that lists none serves any."""

    def __init__(self, models, is_up, aliases, takes_any_model):
        self.models, self.is_up, self.aliases = models, is_up, aliases
        self.takes_any_model = takes_any_model

    def has_route(self, route):
        return True

    def model_for(self, name):
        return self.aliases.get(name, name)

    def routed_as(self, model):
        return "" if self.takes_any_model and not self.lists(model) else model

    def lists(self, model):
        return model in self.models

    knows = lists

    def names(self):
        return set(self.models)

    def usual_model(self):
        return next(iter(self.models), "")

    def why_unserved(self, model, route):
        if not self.is_up:
            return "it is down"
        return "it lacks the model" if model and self.models and not self.lists(model) else ""

    def refusal(self, model, route):
        return ProxyError(503, self.why_unserved(model, route))


class Deployment:
    """What the choice reads of a deployment."""

    def __init__(self, *models, up=True, paused=False, aliases=(), any_model=False, named=True):
        self.name, self.just_loaded = "some", []
        self.catalog = Catalog(list(models), up and not paused, dict(aliases), any_model)
        shared = SimpleNamespace(admission=SimpleNamespace(is_behind_balancer=False))
        self.state = SimpleNamespace(started_at=clock.now(), shared=shared)
        self.agreed = SimpleNamespace(gate=SimpleNamespace(is_closed=paused))
        membership = SimpleNamespace(endpoints=lambda: [SimpleNamespace(named=named)])
        self.local = SimpleNamespace(membership=membership, prober=self)

    async def refresh_models(self):
        self.catalog.models += self.just_loaded


async def chosen(name, *deployments):
    """Return the number of the deployment, or the status of the refusal."""
    fleet = SimpleNamespace(deployments=deployments, in_use=deployments, with_globs=[])
    try:
        return deployments.index(await choose(fleet, name, route=None))
    except ProxyError as error:
        return error.status


async def test_each_rule_comes_before_the_next_whatever_the_order_of_the_file():
    other, unlisted, down = Deployment("other"), Deployment(), Deployment("m", up=False)
    paused, serving = Deployment("m", paused=True), Deployment("m")
    assert await chosen("m", other, unlisted, down, paused, serving, Deployment("m")) == 4
    assert await chosen("m", other, unlisted, down, paused) == 3
    assert await chosen("m", other, unlisted, down) == 503
    assert await chosen("m", other, unlisted) == 1
    assert await chosen("m", other) == 404


async def test_any_model_comes_before_engines_that_list_none():
    assert await chosen("m", Deployment(), Deployment("other", any_model=True)) == 1


async def test_an_alias_counts_only_in_its_own_deployment():
    assert await chosen("short", Deployment("m"), Deployment("m", aliases={"short": "m"})) == 1
    assert await chosen("short", Deployment("m"), Deployment("n", aliases={"short": "m"})) == 404


async def test_no_other_model_answers_a_request_that_names_none():
    down, other = Deployment("m", up=False), Deployment("other")
    assert await chosen("", other, Deployment("m")) == 0
    assert await chosen("", Deployment("m", paused=True), Deployment("m")) == 0
    assert await chosen("", down, other, Deployment("m")) == 2
    assert await chosen("", down, other) == 503


async def test_an_adapter_that_was_loaded_a_moment_ago_is_found():
    loading = Deployment("m")
    loading.just_loaded = ["adapter"]
    assert await chosen("adapter", Deployment("other"), loading) == 1


async def test_a_name_is_not_unknown_while_a_deployment_has_never_answered():
    assert await chosen("m", Deployment("other"), Deployment(up=False)) == 503
    assert await chosen("m", Deployment("other"), Deployment("third", up=False)) == 404


@pytest.mark.parametrize(
    ("named", "registers_after", "expected"), [(False, 5, 0), (False, 6, 404), (True, 1, 404)]
)
async def test_a_404_waits_for_one_round_of_heartbeats(named, registers_after, expected):
    deployment = Deployment("other", named=named)
    asyncio.get_running_loop().call_later(registers_after, deployment.catalog.models.append, "m")
    assert await chosen("m", deployment) == expected
