"""What the config file can say about one tenant."""

# ruff: noqa: RUF009 (these calls return dataclass fields, not shared default values)

from dataclasses import dataclass
from pathlib import Path

from pd_proxy.admission.claim import Priority
from proxy_core.config import values
from proxy_core.config.keys import labelled_key
from proxy_core.config.options import Group

_TENANT = Group("Describe a tenant")


def _priority(text: str) -> Priority:
    return Priority[values.one_of(*(one.name.lower() for one in Priority))(text).upper()]


@dataclass(frozen=True, kw_only=True)
class TenantSettings:
    """One entry under `tenants`."""

    keys: list[str] = _TENANT.repeatable(
        labelled_key,
        None,
        "KEY",
        "API keys that name this tenant. `KEY label=NAME` gives one a "
        "[label](security.md#key-labels)",
        secret=True,
    )
    key_files: list[Path] = _TENANT.repeatable(
        values.local_path,
        None,
        "FILE",
        "[files](security.md#key-files) with one key on each line. A relative path starts at the "
        "config file's directory",
    )
    priority: Priority = _TENANT.option(
        _priority, "normal", "LEVEL", "one of `high`, `normal` and `low`"
    )
    weight: float = _TENANT.option(
        values.positive_number, "1", "NUMBER", "its share among the tenants of the same priority"
    )
    models: list[str] = _TENANT.repeatable(
        str,
        None,
        "NAME",
        "the only models that it can see and use, by name or [glob](#models). By default it "
        "has all",
        guards_access=True,
    )
    max_concurrent: int | None = _TENANT.option(
        values.count, None, "N", "maximum number of open [sequences](#limits)"
    )
    requests_per_minute: int | None = _TENANT.option(
        values.count, None, "N", "maximum rate of requests"
    )
    tokens_per_minute: int | None = _TENANT.option(
        values.count, None, "N", "maximum rate of prompt and completion tokens together"
    )
    queue_timeout: float | None = _TENANT.option(
        values.positive_seconds,
        None,
        "SECONDS",
        "longest time that its requests may wait in a queue. By default it is the deployment's",
    )
    private_cache: bool = _TENANT.option(
        values.yes_or_no,
        "true",
        "BOOLEAN",
        "give its prompts their own `cache_salt`, so that no other tenant can probe its cache",
    )
