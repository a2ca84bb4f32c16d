"""Reading tenants' key files, and checking that each key names one tenant."""

import dataclasses
from pathlib import Path
from typing import Any

from pd_proxy.tenancy.settings import TenantSettings
from proxy_core.config.flags import defaults_of
from proxy_core.config.options import options_of
from proxy_core.config.values import client_key
from proxy_core.errors import describe
from proxy_core.exchange.admission import DEFAULT_TENANT


def resolve_tenants(
    given: dict[str, dict[str, Any]], directory: Path, api_keys: list[str], admin_key: str | None
) -> dict[str, TenantSettings]:
    """Return the tenants with all their keys. Raises ValueError, which never quotes a key."""
    if given and api_keys:
        given = {DEFAULT_TENANT: {}} | given
    tenants, defaults = {}, defaults_of(options_of(TenantSettings))
    owners = {admin_key: "--admin-key"} | dict.fromkeys(api_keys, f"tenants.{DEFAULT_TENANT}")
    for name, values in given.items():
        where, tenant = f"tenants.{name}", TenantSettings(**defaults | values)
        keys = list(tenant.keys)
        for path in tenant.key_files:
            keys += _read(directory / path, f"{where}.key-files")
        if not (keys or (name == DEFAULT_TENANT and api_keys)):
            raise ValueError(f"{where}: it has no key; give it keys or key-files")
        for key in keys:
            if (owner := owners.setdefault(key, where)) != where:
                raise ValueError(f"{where}: one of its keys is also that of {owner}")
        tenants[name] = dataclasses.replace(tenant, keys=keys)
    return tenants


def _read(path: Path, where: str) -> list[str]:
    try:
        lines = path.read_text("utf-8-sig").splitlines()
        keys = [client_key(line) for line in lines if line.strip()]
    except OSError as error:
        raise ValueError(f"{where}: cannot read {path}: {describe(error)}") from None
    except ValueError:
        raise ValueError(f"{where}: {path} must be UTF-8, with one key on each line") from None
    if not keys:
        raise ValueError(f"{where}: {path} is empty")
    return keys
