#!/usr/bin/env bash
# Serves a mixture-of-experts model with vllm-ascend, on nodes of 8 NPUs. Each call of this script
# starts one process, in the foreground. docs/deploy.md lists the environment variables to set.
# This script has not been run on Ascend hardware.
#
#   The PD proxy:       launch.sh pd-proxy
#   Each prefill node:  launch.sh prefiller; launch.sh join
#   Each decode node:   launch.sh rank 0; ... launch.sh rank 7; launch.sh dp-proxy
#
# Further arguments, such as a model's --quantization or --max-model-len, are passed to the process.
set -euo pipefail

npus=8
group_nodes=${GROUP_NODES:-1}
group_ranks=$((group_nodes * npus))
requests_per_rank=32
prefill_port=8100
first_rank_port=8200

serve() {
  local kv_role=$1
  shift
  # Mooncake tells its peers to connect to VLLM_HOST_IP. Without it, vLLM takes the address of the
  # default route, which may be on another network.
  export VLLM_HOST_IP=${NODE_IP:?} HCCL_IF_IP=$NODE_IP
  export HCCL_SOCKET_IFNAME=${NIC:?} GLOO_SOCKET_IFNAME=$NIC TP_SOCKET_IFNAME=$NIC
  # Mooncake picks random ports from 20000 upwards, in a range of 1000 for each NPU. kv_port must be
  # above that range.
  exec vllm serve "${MODEL:?}" --enable-expert-parallel --kv-transfer-config "{
    \"kv_connector\": \"MooncakeConnectorV1\", \"kv_role\": \"$kv_role\", \"kv_port\": \"28000\",
    \"kv_connector_extra_config\": {
      \"prefill\": {\"dp_size\": 1, \"tp_size\": $npus},
      \"decode\": {\"dp_size\": $group_ranks, \"tp_size\": 1}}}" "$@"
}

process=${1:-}
shift || true
case $process in
  pd-proxy)
    export LOCKSTEP_PD_API_KEY=${API_KEY:?} LOCKSTEP_PD_ADMIN_KEY=${ADMIN_KEY:?}
    export LOCKSTEP_PD_CLUSTER_KEY=${CLUSTER_KEY:?} LOCKSTEP_PD_ENGINE_API_KEY=${ENGINE_KEY:?}
    [[ -z ${METRICS_KEY:-} ]] || export LOCKSTEP_PD_METRICS_KEY=$METRICS_KEY
    # --max-per-rank makes excess requests wait in the PD proxy instead of on a rank, so the
    # `auto` policy can choose which of them to send next.
    exec pd-proxy --host 0.0.0.0 --connector ascend-mooncake --sse-keep-alive-interval 15 \
      --prefill-policy prefix --decode-policy auto --max-per-rank "$requests_per_rank" "$@"
    ;;
  prefiller)
    export VLLM_API_KEY=${ENGINE_KEY:?}
    # The PD proxy's `prefix` policy helps only if the prefiller has prefix caching on.
    serve kv_producer --host 0.0.0.0 --port "$prefill_port" --tensor-parallel-size "$npus" \
      --enable-prefix-caching --enable-prompt-tokens-details "$@"
    ;;
  join)
    export LOCKSTEP_JOIN_CLUSTER_KEY=${CLUSTER_KEY:?} LOCKSTEP_JOIN_ENGINE_API_KEY=${ENGINE_KEY:?}
    exec lockstep join --role prefill --engine "${NODE_IP:?}:$prefill_port" \
      --proxy "${FRONT_DOOR:?}:30002" "$@"
    ;;
  rank)
    npu=${1:?which NPU}
    shift
    export ASCEND_RT_VISIBLE_DEVICES=$npu
    serve kv_consumer --host 127.0.0.1 --port $((first_rank_port + npu)) \
      --data-parallel-size "$group_ranks" --data-parallel-rank $((${NODE_INDEX:-0} * npus + npu)) \
      --data-parallel-address "${GROUP_HEAD:?}" --data-parallel-rpc-port 8300 \
      --max-num-seqs "$requests_per_rank" --no-enable-prefix-caching "$@"
    ;;
  dp-proxy)
    export LOCKSTEP_DP_API_KEY=${ENGINE_KEY:?} LOCKSTEP_DP_ADMIN_KEY=${ADMIN_KEY:?}
    export LOCKSTEP_DP_CLUSTER_KEY=${CLUSTER_KEY:?}
    [[ -z ${METRICS_KEY:-} ]] || export LOCKSTEP_DP_METRICS_KEY=$METRICS_KEY
    ranks=()
    for ((npu = 0; npu < npus; npu++)); do
      ranks+=(--rank "127.0.0.1:$((first_rank_port + npu))")
    done
    # The address of the group's first node serves as the group's name, because it is unique.
    exec dp-proxy --host 0.0.0.0 --pd-proxy "${FRONT_DOOR:?}:30002" "${ranks[@]}" \
      --group "${GROUP_HEAD:?}" --group-nodes "$group_nodes" \
      --link-port 30007 --group-port 30008 "$@"
    ;;
  *)
    echo "usage: $0 pd-proxy | prefiller | join | rank NPU | dp-proxy" >&2
    exit 2
    ;;
esac
