"""The launch script, with stand-ins that report how they were started."""

import json
import os
import sys

import pytest

from tests.system.deploy.files import DEPLOY, run
from tests.system.deploy.launches import Launch

STAND_IN = f"""#!{sys.executable} -IS
import json, os, sys
print(json.dumps([[os.path.basename(sys.argv[0]), *sys.argv[1:]], dict(os.environ)]))
"""
SECOND_NODE_OF_TWO = {
    **{name: name.lower() for name in ("API_KEY", "ADMIN_KEY", "CLUSTER_KEY", "ENGINE_KEY")},
    "MODEL": "model",
    "NIC": "eth0",
    "FRONT_DOOR": "10.0.0.1",
    "GROUP_HEAD": "10.0.0.3",
    "NODE_IP": "10.0.0.4",
    "GROUP_NODES": "2",
    "NODE_INDEX": "1",
}


@pytest.fixture
def launch(tmp_path):
    for program in ("vllm", "pd-proxy", "dp-proxy", "lockstep"):
        (tmp_path / program).write_text(STAND_IN)
        (tmp_path / program).chmod(0o755)
    env = {**SECOND_NODE_OF_TWO, "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    return lambda *words: Launch(
        *json.loads(run(DEPLOY / "ascend" / "launch.sh", *words, env=env).stdout)
    )


def value(engine, flag):
    return engine.argv[engine.argv.index(flag) + 1]


def test_the_proxies_fit_their_engines(launch):
    pd, dp, join = (launch(name).parse() for name in ("pd-proxy", "dp-proxy", "join"))
    prefiller, ranks = launch("prefiller"), [launch("rank", str(npu)) for npu in range(8)]

    assert (pd.prefill_policy, pd.decode_policy) == ("prefix", "auto")
    assert "--enable-prefix-caching" in prefiller.argv
    assert [pd.engine_api_key] == dp.api_key == [prefiller.env["VLLM_API_KEY"]]
    assert {address.port for address in (*dp.pd_proxy, *join.proxy)} == {pd.register_port}
    assert join.engine.address.port == int(value(prefiller, "--port"))
    assert [spec.address.authority for spec in dp.rank] == [
        f"{value(rank, '--host')}:{value(rank, '--port')}" for rank in ranks
    ]
    assert [int(value(rank, "--data-parallel-rank")) for rank in ranks] == list(range(8, 16))
    assert dp.group_nodes * dp.dp_size == int(value(ranks[0], "--data-parallel-size")) == 16
    assert not dp.independent


@pytest.mark.parametrize("words", [["prefiller"], ["rank", "0"]], ids=" ".join)
def test_an_engine_gives_its_peers_the_node_s_own_address(launch, words):
    env = launch(*words).env
    assert env["VLLM_HOST_IP"] == env["HCCL_IF_IP"] == SECOND_NODE_OF_TWO["NODE_IP"]


def test_both_roles_describe_the_same_layout(launch):
    prefiller, rank = launch("prefiller"), launch("rank", "0")
    producer, consumer = (json.loads(value(e, "--kv-transfer-config")) for e in (prefiller, rank))
    assert (producer["kv_role"], consumer["kv_role"]) == ("kv_producer", "kv_consumer")
    layout = {
        "prefill": {"dp_size": 1, "tp_size": int(value(prefiller, "--tensor-parallel-size"))},
        "decode": {"dp_size": int(value(rank, "--data-parallel-size")), "tp_size": 1},
    }
    assert producer["kv_connector_extra_config"] == consumer["kv_connector_extra_config"] == layout


def test_further_arguments_win(launch):
    assert launch("pd-proxy", "--max-per-rank", "16").parse().max_per_rank == 16
    assert launch("rank", "3", "--max-num-seqs", "16").argv[-2:] == ["--max-num-seqs", "16"]
