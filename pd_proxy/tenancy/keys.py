"""Reading tenants' key files, and checking that each key names one tenant."""

import dataclasses
from pathlib import Path
from typing import Any

from pd_proxy.tenancy.settings import TenantSettings
from proxy_core.config.flags import defaults_of
from proxy_core.config.keys import check_labels, labelled_key, read_key_file
from proxy_core.config.options import options_of
from proxy_core.config.values import mistakes_in
from proxy_core.exchange.client_keys import DEFAULT_TENANT


def resolve_tenants(
    given: dict[str, dict[str, Any]],
    directory: Path,
    api_keys: list[str],
    operators: dict[str, str],
) -> dict[str, TenantSettings]:
    """Return the tenants with all their keys. Raises ValueError, which never quotes a key.

    `operators` has the flag of each key that no tenant may have.
    """
    if given and api_keys:
        given = {DEFAULT_TENANT: {}} | given
    tenants, defaults = {}, defaults_of(options_of(TenantSettings))
    owners = operators | dict.fromkeys(api_keys, f"tenants.{DEFAULT_TENANT}")
    for name, values in given.items():
        where, tenant = f"tenants.{name}", TenantSettings(**defaults | values)
        keys = list(tenant.keys)
        for path in tenant.key_files:
            with mistakes_in(f"{where}.key-files"):
                keys += read_key_file(directory / path, labelled_key)
        # An empty list or file is no mistake: that is how a tenant's last key is revoked.
        if not (values.keys() & {"keys", "key_files"} or (name == DEFAULT_TENANT and api_keys)):
            raise ValueError(f"{where}: it has no key; give it keys or key-files")
        for key in keys:
            if (owner := owners.setdefault(key, where)) != where:
                raise ValueError(f"{where}: one of its keys is also that of {owner}")
        tenants[name] = dataclasses.replace(tenant, keys=keys)
    for name, tenant in tenants.items():
        with mistakes_in(f"tenants.{name}"):
            check_labels([*tenant.keys, *(api_keys if name == DEFAULT_TENANT else ())], owners)
    return tenants
