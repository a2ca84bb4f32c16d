# Scrape each proxy directly, never through a load balancer. Keep the two job names: the alert rules
# and the dashboard use them to tell PD proxies from DP proxies. Outside Kubernetes, replace
# `dns_sd_configs` with `static_configs`.
global:
  scrape_interval: 10s
  evaluation_interval: 10s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: lockstep-pd
    # This file holds the proxies' --metrics-key, which can only read.
    authorization: {credentials_file: /etc/prometheus/lockstep-metrics-key}
    dns_sd_configs:
      - {names: [front-doors.lockstep.svc.cluster.local], type: A, port: 10001}

  - job_name: lockstep-dp
    authorization: {credentials_file: /etc/prometheus/lockstep-metrics-key}
    dns_sd_configs:
      - {names: [decode-nodes.lockstep.svc.cluster.local], type: A, port: 10004}
