"""What a front door needs to join the others."""

import secrets
import socket

from pd_proxy.doors.doors import Doors
from pd_proxy.doors.messages import Signer, Worker, new_door_id
from pd_proxy.doors.store import Store
from registry.access import ClusterKey
from registry.address import Address


def common_key(cluster_key: ClusterKey | None) -> bytes:
    """Return the key for a `Signer`. Without a cluster key, only a door's own workers need it."""
    return cluster_key.server_secret if cluster_key else secrets.token_bytes(32)


def door_name(bound: Address) -> str:
    is_alike_everywhere = bound.is_wildcard or bound.host in ("127.0.0.1", "::1", "localhost")
    return f"{socket.gethostname()}:{bound.port}" if is_alike_everywhere else bound.authority


def without_siblings(bound: Address, cluster_key: ClusterKey | None, url: str | None) -> Doors:
    signer, door_id = Signer(common_key(cluster_key)), new_door_id()
    store = Store(url, signer, door_id) if url else None
    return Doors(Worker.new(door_id, door_name(bound)), signer, store)
