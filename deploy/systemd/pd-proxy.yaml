# The PD proxy's settings: see docs/fleet.md. After a change, run `systemctl reload pd-proxy`.
# Install this file in /etc/lockstep with mode 644, because the proxy reads it without being root.
# The keys therefore belong in pd-proxy.env.
connector: nixl
prefill-policy: prefix
decode-policy: auto
# Keep this below the read timeout of whatever stands in front of the proxy.
sse-keep-alive-interval: 15
# To use more than one core, set this and restart the unit.
#workers: 4
# Tenants: see docs/tenants.md. To let the proxy read their key files, see pd-proxy.service.
# tenants:
#   chat: {key-files: [keys/chat], priority: high}
#   batch: {key-files: [keys/batch], priority: low, queue-timeout: 300}
