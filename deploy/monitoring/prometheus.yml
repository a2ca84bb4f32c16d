# Scrape each proxy directly, never through a load balancer. Keep the two job names: the alert rules
# and the dashboard use them to tell PD proxies from DP proxies. Outside Kubernetes, replace
# `dns_sd_configs` with `static_configs`.
global:
  scrape_interval: 10s
  evaluation_interval: 10s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: lockstep-pd
    # A proxy that has an --api-key serves /metrics only to a client that sends its --admin-key.
    authorization: {credentials_file: /etc/prometheus/lockstep-admin-key}
    dns_sd_configs:
      - {names: [front-doors.lockstep.svc.cluster.local], type: A, port: 10001}

  - job_name: lockstep-dp
    authorization: {credentials_file: /etc/prometheus/lockstep-admin-key}
    dns_sd_configs:
      - {names: [decode-nodes.lockstep.svc.cluster.local], type: A, port: 10004}
