"""Real nginx and HAProxy on loopback, with the configs of docs/front-doors.md."""

import os
import re
import shutil

import pytest

from lockstep_cli.local_cluster import LOOPBACK, free_port
from tests.system.deploy.files import ROOT

_PATH = os.pathsep.join([os.environ["PATH"], "/usr/sbin"])
# What a distribution's own nginx.conf has, but with every file in one directory.
_AROUND_NGINX = """
daemon off;
master_process off;
pid nginx.pid;
events {}
http {
    access_log off;
    client_body_temp_path body;
    proxy_temp_path proxy;
    fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi;
    scgi_temp_path scgi;
    %s
}
"""


def find(name):
    return shutil.which(name, path=_PATH) or pytest.skip(f"{name} is not installed")


def start_balancer(cluster, name, doors):
    """Only the addresses differ from those in the docs."""
    page = (ROOT / "docs" / "front-doors.md").read_text()
    [config] = re.findall(rf"^```{name}\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    addresses, port = iter(door.address for door in doors), free_port()
    config, count = re.subn(r"10\.0\.0\.\d:10001", lambda _: next(addresses), config)
    config, listening = re.subn(r":?\b8000\b", f"{LOOPBACK}:{port}", config)
    assert (count, listening) == (len(doors), 1)
    path = cluster.directory / f"{name}.conf"
    if name == "nginx":
        path.write_text(_AROUND_NGINX % config)
        flags = "-p", cluster.directory, "-e", "stderr", "-c", path
    else:
        path.write_text(config)
        flags = "-db", "-f", path
    return cluster.start(name, (find(name), *flags), port)
