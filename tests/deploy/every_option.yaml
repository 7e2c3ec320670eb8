image: {repository: example.com/kvpeer, tag: "1", pullSecrets: [{name: pull}]}
capacityGiB: 0.0625
settings: {max_peers: 256, stall_timeout_s: 1.5, evacuate_timeout_s: 30, allow: [127.0.0.0/8], verify: true}
existingSecret: mine
ipv6: true
disk: {enabled: true, capacity: 1GiB}
rdma: {enabled: true, devices: "mlx5_0:1"}
redis:
  url: redis://:password@redis:6379/1
  to: [{podSelector: {matchLabels: {app: redis}}}]
podMonitor: {enabled: true, labels: {release: prometheus}}
alerts: {enabled: true, labels: {release: prometheus}}
