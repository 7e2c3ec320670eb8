# For a Prometheus that has no operator. The rules and the dashboard look for the job "kvpeer".
rule_files: [chart/alerts.yaml]
scrape_configs:
  - job_name: kvpeer
    scrape_interval: 15s
    static_configs:
      - targets: [10.0.0.5:9710, 10.0.0.6:9710]  # Each node's --metrics.
