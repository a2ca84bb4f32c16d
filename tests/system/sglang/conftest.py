import pytest

from tests.system.fleet.conftest import fleet
from tests.system.sglang.parts import ADMIN

__all__ = ["fleet"]


@pytest.fixture(autouse=True)
def engine_key(monkeypatch):
    """Both proxies send it. SGLang takes most orders only with an admin key."""
    for proxy in ("PD", "DP"):
        monkeypatch.setenv(f"LOCKSTEP_{proxy}_ENGINE_API_KEY", ADMIN["admin_api_key"])
