# Each proxy is scraped by itself, never through a load balancer. The rules and the dashboard tell
# the two kinds apart by these job names. Outside Kubernetes, use `static_configs`.
global:
  scrape_interval: 10s
  evaluation_interval: 10s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: lockstep-pd
    # A proxy with --api-key shows its metrics only for its --admin-key.
    authorization: {credentials_file: /etc/prometheus/lockstep-admin-key}
    dns_sd_configs:
      - {names: [front-doors.lockstep.svc.cluster.local], type: A, port: 10001}

  - job_name: lockstep-dp
    authorization: {credentials_file: /etc/prometheus/lockstep-admin-key}
    dns_sd_configs:
      - {names: [decode-nodes.lockstep.svc.cluster.local], type: A, port: 10004}
