# Add these to your Prometheus. The rules and the dashboard look for the job "kvpeer".
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: kvpeer
    scrape_interval: 15s
    dns_sd_configs:
      - names: [kvpeer-metrics.default.svc.cluster.local]  # EDIT: the namespace.
        type: A
        port: 9710
        refresh_interval: 15s
