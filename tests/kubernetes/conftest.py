"""A real API server on loopback, with no nodes and no controllers, so no pod ever runs."""

import json
import os
import secrets
import shutil
import subprocess
from contextlib import ExitStack

import pytest
import trustme
import uvloop

from lockstep_cli.local_cluster import free_port
from tests.support.waiting import until

LOOPBACK = "127.0.0.1"
NAMESPACE = "lockstep"


def program(name):
    found = shutil.which(name, path=os.path.expanduser(os.environ.get("KUBE_BIN", "")) or None)
    if not found:
        pytest.exit(f"there is no {name}; set KUBE_BIN, as docs/deploy.md describes", returncode=1)
    return os.path.abspath(found)


class Kubectl:
    """Runs kubectl with no environment of yours, so that it cannot find another cluster."""

    def __init__(self, home, server, authority, token):
        cluster = {"server": server, "certificate-authority": str(authority)}
        context = {"cluster": "test", "user": "test", "namespace": NAMESPACE}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": context}],
            "current-context": "test",
        }
        path = home / "kubeconfig"
        path.write_text(json.dumps(config))
        self._command = [program("kubectl"), f"--kubeconfig={path}", "--warnings-as-errors"]
        self._env = {"HOME": str(home)}

    def attempt(self, *words, text=""):
        command = [*self._command, *words]
        return subprocess.run(
            command, input=text, env=self._env, capture_output=True, text=True, timeout=60
        )

    def __call__(self, *words, text=""):
        result = self.attempt(*words, text=text)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def get(self, kind):
        items = json.loads(self("get", kind, "--output=json"))["items"]
        return {item["metadata"]["name"]: item for item in items}


@pytest.fixture(scope="session")
def kubectl(tmp_path_factory):
    home = tmp_path_factory.mktemp("cluster")
    authority, token = trustme.CA(), secrets.token_hex()
    authority.cert_pem.write_to_path(home / "ca.pem")
    certificate = authority.issue_cert(LOOPBACK)
    certificate.cert_chain_pems[0].write_to_path(home / "cert.pem")
    certificate.private_key_pem.write_to_path(home / "key.pem")
    (home / "tokens.csv").write_text(f"{token},test,test,system:masters\n")
    port = free_port()
    etcd, peer = (f"http://{LOOPBACK}:{free_port()}" for _ in range(2))
    kubectl = Kubectl(home, f"https://{LOOPBACK}:{port}", home / "ca.pem", token)
    servers = {
        "etcd": [
            "--data-dir=etcd",
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
        ],
        "kube-apiserver": [
            f"--etcd-servers={etcd}",
            f"--bind-address={LOOPBACK}",
            f"--secure-port={port}",
            f"--advertise-address={LOOPBACK}",
            # The reconciler refuses to advertise a loopback address.
            "--endpoint-reconciler-type=none",
            "--tls-cert-file=cert.pem",
            "--tls-private-key-file=key.pem",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            f"--service-account-issuer=https://{LOOPBACK}:{port}",
            "--service-account-key-file=key.pem",
            "--service-account-signing-key-file=key.pem",
            "--service-cluster-ip-range=10.96.0.0/24",
        ],
    }
    with ExitStack() as stack:
        processes = {name: _start(stack, home, name, flags) for name, flags in servers.items()}

        def is_ready():
            for name, process in processes.items():
                assert process.poll() is None, (home / f"{name}.log").read_text()[-2000:]
            return kubectl.attempt("get", "--raw=/readyz").returncode == 0

        uvloop.run(until(is_ready, seconds=120, longest_delay=0.5))
        kubectl("create", "namespace", NAMESPACE)
        labels = (f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn"))
        kubectl("label", "namespace", NAMESPACE, *labels)
        # A pod needs this account, which a controller would have made.
        kubectl("create", "serviceaccount", "default")
        yield kubectl


def _start(stack, home, name, flags):
    with (home / f"{name}.log").open("w") as log:
        process = subprocess.Popen(
            [program(name), *flags], cwd=home, env={}, stdout=log, stderr=log
        )
    stack.enter_context(process)
    # Their data is thrown away, so there is no reason to wait for an orderly end.
    stack.callback(process.kill)
    return process
