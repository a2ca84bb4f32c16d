"""The tenants of a front door, with what each has used. They outlast a reload. No I/O."""

import time
from collections.abc import Iterator, Mapping

from pd_proxy.tenancy.limits import Limits
from pd_proxy.tenancy.settings import TenantSettings
from pd_proxy.tenancy.tally import Counts
from proxy_core.config.flags import defaults_of
from proxy_core.config.options import options_of
from proxy_core.errors import ProxyError
from proxy_core.exchange.admission import DEFAULT_TENANT
from proxy_core.status import ModelUsage

OTHER_MODELS = "other"
_MOST_MODELS = 100
_UNLIMITED = TenantSettings(**defaults_of(options_of(TenantSettings)))


class Tenant:
    """One team or application."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.settings = _UNLIMITED
        self.limits = Limits()
        self.usage: dict[str, ModelUsage] = {}

    def configure(self, settings: TenantSettings) -> None:
        self.settings = settings
        self.limits.configure(settings, time.monotonic())

    def may_use(self, *names: str) -> bool:
        """The names are those of one model."""
        return not self.settings.models or any(name in self.settings.models for name in names)

    def add_usage(self, model: str, counts: Counts) -> None:
        if model not in self.usage and len(self.usage) >= _MOST_MODELS:
            model = OTHER_MODELS
        if not (usage := self.usage.get(model)):
            usage = self.usage[model] = ModelUsage(model)
        prompt, cached, completion = counts
        usage.add(
            prompt.tokens,
            cached.tokens,
            completion.tokens,
            prompt.tokens * (not prompt.is_exact) + completion.tokens * (not completion.is_exact),
            not cached.is_exact,
        )


class Tenants:
    """Finds a tenant by the name that its key has given."""

    def __init__(self, keeps_records: bool) -> None:
        self._keeps_records = keeps_records
        self._tenants: dict[str, Tenant] = {}
        self.configure({})

    def configure(self, settings: Mapping[str, TenantSettings]) -> None:
        self.are_configured = bool(settings)
        # Without tenants or a log, requests reach the engines as they came, and nothing is counted.
        self.are_metered = self.are_configured or self._keeps_records
        self.has_private_caches = any(one.private_cache for one in settings.values())
        before, self._tenants = self._tenants, {}
        for name, one in (settings or {DEFAULT_TENANT: _UNLIMITED}).items():
            self._tenants[name] = before.get(name) or Tenant(name)
            self._tenants[name].configure(one)

    def __iter__(self) -> Iterator[Tenant]:
        return iter(self._tenants.values() if self.are_metered else ())

    def named(self, name: str) -> Tenant:
        if not (tenant := self._tenants.get(name)):
            raise ProxyError(401, "the API key has just been withdrawn")
        return tenant
