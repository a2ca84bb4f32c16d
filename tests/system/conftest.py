import pytest
import trustme


@pytest.fixture(scope="session")
def lone_certificate(tmp_path_factory):
    path = tmp_path_factory.mktemp("trust") / "ca.pem"
    trustme.CA().cert_pem.write_to_path(path)
    return path


@pytest.fixture(autouse=True)
def small_trust_store(monkeypatch, lone_certificate):
    """Spare each process that a test starts the 0.1 s that it takes to load the public CAs."""
    monkeypatch.setenv("SSL_CERT_FILE", str(lone_certificate))
