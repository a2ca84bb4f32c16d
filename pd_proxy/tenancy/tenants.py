"""The tenants of a front door, with what each has used. That outlasts a reload and a restart."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from pd_proxy.tenancy.counts import Counts
from pd_proxy.tenancy.ledger import Account, Ledger
from pd_proxy.tenancy.limits import Limits
from pd_proxy.tenancy.settings import TenantSettings
from proxy_core.config.flags import defaults_of
from proxy_core.config.globs import Glob, is_glob
from proxy_core.config.options import options_of
from proxy_core.errors import ProxyError
from proxy_core.exchange.client_keys import DEFAULT_TENANT
from proxy_core.status import ModelUsage
from registry import clock

OTHER_MODELS = "other"
_MOST_MODELS = 100
_UNLIMITED = TenantSettings(**defaults_of(options_of(TenantSettings)))

# It is given the tenant's name, and what to call when a request has begun.
NewLimits = Callable[[str, Callable[[], None]], Limits]


class Tenant:
    """One team or application."""

    def __init__(self, name: str, ledger: Ledger | None, new_limits: NewLimits) -> None:
        self.name = name
        self.settings = _UNLIMITED
        # Its `models` are of these two kinds.
        self.exact_models: list[str] = []
        self.globs: dict[str, Glob] = {}
        self.limits = new_limits(name, self._save)
        self.usage: dict[str, ModelUsage] = {}
        self._ledger = ledger
        if account := ledger and ledger.account_of(name):
            # The clock may have been set back meanwhile.
            age = max(0.0, time.time() - account.time)
            self.limits.restore(account.buckets, clock.now() - age)
            self.usage = {usage.model: usage for usage in account.usage}

    def configure(self, settings: TenantSettings) -> None:
        self.settings = settings
        self.exact_models = [name for name in settings.models if not is_glob(name)]
        self.globs = {name: Glob(name) for name in settings.models if is_glob(name)}
        self.limits.configure(settings, clock.now())

    def may_use(self, name: str, model: str) -> bool:
        """`model` is the engines' own name for what the client calls `name`."""
        if not self.settings.models or name in self.exact_models or model in self.exact_models:
            return True
        # The pattern itself names no model, so no engine may be sent it.
        return model not in self.globs and any(one.matches(name) for one in self.globs.values())

    def models_among(self, names: Sequence[str]) -> Iterator[str]:
        """Yield its `models` in their order, with the names that match in place of each glob."""
        for entry in self.settings.models:
            glob = self.globs.get(entry)
            yield from filter(glob.matches, names) if glob else [entry]

    def add_usage(self, model: str, counts: Counts) -> None:
        if model not in self.usage and len(self.usage) >= _MOST_MODELS:
            model = OTHER_MODELS
        if not (usage := self.usage.get(model)):
            usage = self.usage[model] = ModelUsage(model)
        prompt, cached, completion = counts
        estimated = 0 if prompt.is_exact else prompt.tokens
        estimated += 0 if completion.is_exact else completion.tokens
        usage.add(prompt.tokens, cached.tokens, completion.tokens, estimated, not cached.is_exact)
        self._save()

    def charge(self, tokens: int, begun_under: int | None) -> None:
        """Take tokens that have come to light only after their request was counted."""
        self.limits.charge(tokens, begun_under, clock.now())
        self._save()

    def _save(self) -> None:
        if self._ledger:
            levels = self.limits.levels(clock.now())
            self._ledger.note(Account(1, self.name, time.time(), levels, list(self.usage.values())))


class Tenants:
    """Finds a tenant by the name that its key has given. Call `configure` first."""

    def __init__(self, keeps_records: bool, ledger: Ledger | None) -> None:
        self._keeps_records, self._ledger = keeps_records, ledger
        self._tenants: dict[str, Tenant] = {}
        # One that a reload has removed may still have open requests, and may come back.
        self._ever: dict[str, Tenant] = {}
        self._new_limits: NewLimits = lambda _, on_change: Limits(on_change)

    def use_limits(self, new_limits: NewLimits) -> None:
        """Call this before the first request."""
        self._new_limits, self._ever = new_limits, {}
        self.configure(self._settings)

    def configure(self, settings: Mapping[str, TenantSettings]) -> None:
        self._settings = settings
        self.are_configured = bool(settings)
        self.are_several = len(settings) > 1
        # Without tenants or a log, requests reach the engines as they came, and nothing is counted.
        self.are_metered = self.are_configured or self._keeps_records
        self.has_private_caches = any(one.private_cache for one in settings.values())
        self._tenants = {}
        for name, one in (settings or {DEFAULT_TENANT: _UNLIMITED}).items():
            tenant = self._ever.get(name) or Tenant(name, self._ledger, self._new_limits)
            self._tenants[name] = self._ever[name] = tenant
            tenant.configure(one)

    def __iter__(self) -> Iterator[Tenant]:
        return iter(self._tenants.values() if self.are_metered else ())

    def named(self, name: str) -> Tenant:
        if not (tenant := self._tenants.get(name)):
            raise ProxyError(401, "the API key has just been withdrawn")
        return tenant
