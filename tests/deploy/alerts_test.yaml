# For `promtool test rules`: the rules with their real times, on series that are made up.
rule_files: [../../deploy/chart/alerts.yaml]
evaluation_interval: 15s
tests:
  - name: a restart fires nothing, though its peers list the node as down for 105 s
    interval: 15s
    input_series:
      - {series: 'up{job="kvpeer",instance="a"}', values: 1x3 0x3 1x80}
      - {series: 'kvpeer_peer_healthy{job="kvpeer",instance="b",peer="a"}', values: 1x3 0x6 1x80}
      - {series: 'kvpeer_attached{job="vllm"}', values: 1x3 0x8 1x80}
      - {series: 'kvpeer_quarantined_slots{job="kvpeer",instance="b"}', values: 0x3 9 0x80}
      - {series: 'kvpeer_loads_total{job="kvpeer",reason="complete"}', values: 0+10x80}
      - {series: 'kvpeer_loads_total{job="kvpeer",reason="unreachable"}', values: 0x3 500x80}
    promql_expr_test:
      - expr: count by (alertstate) (count_over_time(ALERTS[20m]))
        eval_time: 20m
        exp_samples: [{labels: '{alertstate="pending"}', value: 5}]

  - name: a frozen node fires before its liveness probe restarts it
    interval: 15s
    input_series:
      - {series: 'up{job="kvpeer",instance="a"}', values: 1 0x20}
      - {series: 'kvpeer_peer_healthy{job="kvpeer",instance="b",peer="a"}', values: 1 0x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 2m30s
        exp_samples:
          - {labels: '{alertname="KvpeerNodeDown"}', value: 1}
          - {labels: '{alertname="KvpeerPeerUnhealthy"}', value: 1}

  - name: every other rule fires on its own trouble
    interval: 15s
    input_series:
      - {series: 'kvpeer_loads_total{job="kvpeer",reason="miss"}', values: 0+10x60}
      - {series: 'kvpeer_loads_total{job="kvpeer",reason="stalled"}', values: 0+1x60}
      - {series: 'kvpeer_checksum_failures_total{job="kvpeer",instance="a"}', values: 0x9 1x50}
      - {series: 'kvpeer_rotten_blocks_total{job="kvpeer",instance="a"}', values: 0x60}
      - {series: 'kvpeer_checksum_failures_total{job="kvpeer",instance="b"}', values: 0x60}
      - {series: 'kvpeer_rotten_blocks_total{job="kvpeer",instance="b"}', values: 0x9 1x50}
      - {series: 'kvpeer_internal_errors_total{job="kvpeer"}', values: 0x9 1x50}
      - {series: 'kvpeer_quarantined_slots{job="kvpeer"}', values: 9x60}
      - {series: 'kvpeer_attached{job="vllm"}', values: 0x60}
      - {series: 'kvpeer_disk_healthy{job="kvpeer"}', values: 0x60}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 12m
        exp_samples:
          - {labels: '{alertname="KvpeerLoadsFailing"}', value: 1}
          - {labels: '{alertname="KvpeerBlocksDamaged"}', value: 2}
          - {labels: '{alertname="KvpeerInternalError"}', value: 1}
          - {labels: '{alertname="KvpeerEngineHasNoNode"}', value: 1}
          - {labels: '{alertname="KvpeerSlotsStuck"}', value: 1}
          - {labels: '{alertname="KvpeerDiskOutOfUse"}', value: 1}
