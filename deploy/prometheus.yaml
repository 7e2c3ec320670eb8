# Add these to your Prometheus. The rules and the dashboard look for the job "kvpeer".
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: kvpeer
    scrape_interval: 15s
    kubernetes_sd_configs:
      - role: pod
        selectors: [{role: pod, label: app=kvpeer}]
    relabel_configs:
      - {source_labels: [__meta_kubernetes_pod_container_port_name], regex: metrics, action: keep}
      - {source_labels: [__meta_kubernetes_pod_node_name], target_label: instance}
