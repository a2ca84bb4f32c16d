# An example for KEDA 2.12 or later, which scales the engines of deploy/kubernetes: see
# docs/deploy.md. Set `serverAddress` to your Prometheus.
#
# Each query gives a total for the role, and each threshold is one pod's share of it. So pods that
# are still loading their model do not cause more pods to be started.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: prefill
  namespace: lockstep
spec:
  scaleTargetRef: {name: prefill}
  # With no engine in a role, requests are refused and nothing would show the demand.
  minReplicaCount: 1
  maxReplicaCount: 8
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleUp:
          policies: [{type: Pods, value: 2, periodSeconds: 120}]
        # An engine takes minutes to start, and its prefix cache goes with it.
        scaleDown:
          stabilizationWindowSeconds: 900
          policies: [{type: Pods, value: 1, periodSeconds: 600}]
  triggers:
    - name: queued-prefill
      type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: http://prometheus.monitoring.svc:9090
        # Each PD proxy knows only its own prompts, so these add up.
        query: sum(avg_over_time(lockstep_queued_prefill_seconds{job="lockstep-pd",deployment=""}[2m]))
        threshold: "0.5"
        ignoreNullValues: "false"
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: decode
  namespace: lockstep
spec:
  scaleTargetRef: {name: decode}
  minReplicaCount: 1
  maxReplicaCount: 8
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleUp:
          policies: [{type: Pods, value: 2, periodSeconds: 120}]
        scaleDown:
          stabilizationWindowSeconds: 900
          policies: [{type: Pods, value: 1, periodSeconds: 600}]
  triggers:
    - name: kv-use
      type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: http://prometheus.monitoring.svc:9090
        # Every PD proxy reports the same engines, so these must not be added up.
        query: >-
          max(avg_over_time(lockstep_kv_usage_ratio{job="lockstep-pd",deployment="",role="decode"}[2m])
          * lockstep_serving_ranks{job="lockstep-pd",deployment="",role="decode"})
        # A pod has two ranks, and each should use 60% of its KV.
        threshold: "1.2"
        ignoreNullValues: "false"
    - name: waiting-requests
      type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: http://prometheus.monitoring.svc:9090
        query: >-
          sum(avg_over_time(lockstep_queued_requests{job="lockstep-pd",deployment="",role="decode"}[2m]))
          + max(avg_over_time(lockstep_engine_waiting_requests{job="lockstep-pd",deployment="",role="decode"}[2m]))
        threshold: "4"
        ignoreNullValues: "false"
