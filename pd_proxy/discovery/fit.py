"""Whether a member's family and role are those that its deployment needs. No I/O."""

from typing import NamedTuple

from pd_proxy.connectors.base import Connector
from proxy_core.endpoints.endpoint import Endpoint
from proxy_core.family import EngineFamily
from proxy_core.family.traits import WHOLE

_STARTED_AS = {"prefill": "a prefiller", "decode": "a decoder", WHOLE: "a plain engine"}


class Misfit(NamedTuple):
    """Why a member gets no work, and what an operator can do about that."""

    problem: str
    cure: str


def misfit(endpoint: Endpoint, connector: Connector, family: EngineFamily) -> Misfit | None:
    """`family` is the deployment's."""
    name, role = endpoint.family.name, endpoint.traits.role
    if endpoint.family is not family:
        if not connector.family:
            problem = f"it runs {name}, and the deployment's other engines run {family.name}"
            return Misfit(problem, "give each family a deployment of its own")
        problem = f"it runs {name}, but the connector is for {family.name}"
        return Misfit(problem, f"use {_connector_for(endpoint)}")
    wanted = endpoint.role if connector.has_prefill_stage else WHOLE
    if role in ("", wanted):
        return None
    problem = f"it was started as {_STARTED_AS[role]}, but is used as {_STARTED_AS[wanted]}"
    if WHOLE in (role, wanted):
        flag = "without --disaggregation-mode" if wanted == WHOLE else _with_mode(wanted)
        return Misfit(problem, f"use {_connector_for(endpoint)}, or start it {flag}")
    return Misfit(problem, f"name it with --{role}, or start it {_with_mode(wanted)}")


def _connector_for(endpoint: Endpoint) -> str:
    """Only SGLang tells its role."""
    if not endpoint.traits.role:
        return f"a --connector for {endpoint.family.name}"
    return "--connector none" if endpoint.traits.role == WHOLE else "--connector sglang"


def _with_mode(role: str) -> str:
    return f"with --disaggregation-mode {role}"
