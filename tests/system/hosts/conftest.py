"""These tests run real processes on hosts that are network namespaces."""

import pytest

from tests.support.hosts import Network


def pytest_collection_modifyitems(items):
    # Each test starts several interpreters, which takes long on a busy machine.
    for item in items:
        if "network" in item.fixturenames:
            item.add_marker(pytest.mark.timeout(240))


@pytest.fixture
def network(tmp_path):
    with Network(tmp_path) as network:
        yield network
        print(network.logs())
        assert [one.log for one in network.processes if "Traceback" in one.log] == []
