"""Stands in for `vllm serve`: it starts the simulated engine that the flags describe."""

import argparse
import json
import os
import sys

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("command", choices=["serve"])
    parser.add_argument("model")
    parser.add_argument("--host", default=os.environ["HOST_ADDRESS"])
    parser.add_argument("--port", required=True)
    parser.add_argument("--kv-transfer-config", type=json.loads, required=True)
    given = parser.parse_args()
    assert given.kv_transfer_config["kv_connector"] == "NixlConnector"
    if given.kv_transfer_config["kv_role"] == "kv_producer":
        # vLLM tells decoders to look for the KV on `localhost` otherwise.
        assert os.environ["VLLM_NIXL_SIDE_CHANNEL_HOST"] == given.host
        role = ["--prefillers", "1", "--ranks", "0", "--prefill-port", given.port]
    else:
        role = ["--prefillers", "0", "--ranks", "1", "--rank-port", given.port]
    flags = ["--stock", "--host", given.host, "--model", given.model, "--step-time", "0.002"]
    os.execv(sys.executable, [sys.executable, "-m", "lockstep_cli", "sim", *flags, *role])
