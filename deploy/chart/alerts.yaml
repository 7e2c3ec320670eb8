# A node that restarts is away for under a minute, and its peers list it as down for one more.
# So a rule that a restart can set off waits longer than that.
groups:
  - name: kvpeer
    rules:
      - alert: KvpeerNodeDown
        expr: up{job="kvpeer"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is frozen or gone, so its engines recompute."

      - alert: KvpeerEngineHasNoNode
        expr: kvpeer_attached{} == 0  # From vLLM's own /metrics, under whatever job scrapes that.
        for: 3m  # It also pins the pool again, which takes a minute if that is large.
        labels: {severity: warning}
        annotations:
          summary: "The engine {{ $labels.instance }} serves with no cache. Its log says why."

      - alert: KvpeerPeerUnhealthy
        expr: count by (peer) (kvpeer_peer_healthy{job="kvpeer"} == 0)
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Nodes cannot load from {{ $labels.peer }}. Run kvpeer doctor on it."

      - alert: KvpeerLoadsFailing
        expr: >-
          sum(rate(kvpeer_loads_total{job="kvpeer",reason!~"complete|miss|cancelled|too_slow"}[5m]))
          / sum(rate(kvpeer_loads_total{job="kvpeer"}[5m])) > 0.05
        for: 10m  # Longer than the range, so that one burst of failures never fires it.
        labels: {severity: warning}
        annotations:
          summary: Over 5% of loads fail. kvpeer status gives the reasons.

      - alert: KvpeerBlocksDamaged
        expr: >-
          increase(kvpeer_checksum_failures_total{job="kvpeer"}[15m])
          + increase(kvpeer_rotten_blocks_total{job="kvpeer"}[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} discarded damaged blocks. Suspect the hardware."

      - alert: KvpeerInternalError
        expr: increase(kvpeer_internal_errors_total{job="kvpeer"}[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} met a bug in kvpeer. Its log has the traceback."

      - alert: KvpeerSlotsStuck
        expr: kvpeer_quarantined_slots{job="kvpeer"} > 0
        for: 5m  # A fence frees them within seconds.
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has slots in quarantine that are not coming back."

      - alert: KvpeerDiskOutOfUse
        expr: kvpeer_disk_healthy{job="kvpeer"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} runs on memory alone. kvpeer status says why."
