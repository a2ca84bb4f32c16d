# The PD proxies' settings: see docs/fleet.md. After a change, run
#   docker compose --file deploy/compose.yaml kill --signal SIGHUP pd-proxy second-pd-proxy
prefill-policy: prefix
decode-policy: auto
# Keep this below the read timeout of whatever stands in front of the proxy.
sse-keep-alive-interval: 15
# Keep this below `stop_grace_period` in compose.yaml.
drain-timeout: 30
# Tenants: see docs/tenants.md. Mount their key files as compose.yaml shows.
# tenants:
#   chat: {key-files: [/keys/chat], priority: high}
#   batch: {key-files: [/keys/batch], priority: low, queue-timeout: 300}
