"""A real store for the front doors of a benchmark."""

import shutil

from lockstep_cli.local_cluster import LOOPBACK, LocalCluster, free_port


def start_store(cluster: LocalCluster) -> tuple[str, ...]:
    """Return the flags with which a front door joins it."""
    if not (server := shutil.which("valkey-server") or shutil.which("redis-server")):
        raise SystemExit("several front doors need valkey-server or redis-server")
    port = free_port()
    command = server, "--bind", LOOPBACK, "--port", port, "--save", ""
    cluster.start("store", command, port, cwd=cluster.directory)
    return (
        "--shared-state",
        f"valkey://{LOOPBACK}:{port}",
        "--cluster-key",
        "the benchmark's own key",
    )
