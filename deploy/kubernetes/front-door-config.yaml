# The PD proxies' settings: see docs/fleet.md. The keys belong in the Secret.
# This ConfigMap is not generated, because a generated one gets a new name with every change, and
# that would replace the pods.
apiVersion: v1
kind: ConfigMap
metadata:
  name: front-door
data:
  pd-proxy.yaml: |
    connector: nixl
    prefill-policy: prefix
    decode-policy: auto
    # Keep this below the read timeout of whatever stands in front of the proxy.
    sse-keep-alive-interval: 15
    log-format: json
    # Tenants: see docs/tenants.md. Each entry of the Secret `tenant-keys` is a file beside this one.
    # tenants:
    #   chat: {key-files: [chat], priority: high}
    #   batch: {key-files: [batch], priority: low, queue-timeout: 300}
