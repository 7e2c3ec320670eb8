image:
  repository: kvpeer  # Build it from deploy/Dockerfile, and push it where your hosts can pull it.
  tag: ""  # The chart's own version.
  pullSecrets: []

# The size of each host's pool, in GiB. The node asks Kubernetes for this and `overheadGiB`.
capacityGiB: 64
overheadGiB: 2  # Add 1 for every four million blocks in the pool and on the disk.
cpu: "2"

# Any other settings, by the names in docs/settings.md.
settings: {}
logFormat: json

nodeSelector: {kvpeer: "true"}
tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

# Above the engines', so that the kubelet evicts one of them before the cache of all of them.
priorityClass:
  create: true
  name: ""  # The release's name.
  value: 1000000

# The node's user and group. An engine must run as root, or be in that group.
user: 5710
group: 5710
socketFolder: /run/kvpeer
# Kubernetes makes a host's folders for root, so a short init container gives them to the user.
# Turn this off if your hosts' images have the folders already.
chownFolders: true

# A Secret of your own, with the key `secret`, and `second` while you change it. Without one, the
# chart makes a secret, and keeps it through upgrades.
existingSecret: ""

ipv6: false  # Whether pods' first addresses are IPv6.
ports:
  control: 5710
  commands: 5711  # Where `kvpeer status` and the like hear the nodes' answers.
  dataOffset: 1000  # Blocks move on each of those two, plus this.
  http: 9710

disk:
  enabled: false
  folder: /var/cache/kvpeer
  capacity: 1TiB

rdma:
  enabled: false
  resource: rdma/hca  # As your device plugin names it.
  devices: ""  # UCX_NET_DEVICES, such as mlx5_0:1,eth0.

# A directory, for fleets of more than a few dozen hosts. Without it, nodes find each other by DNS.
redis:
  url: ""
  ports: [6379]
  to: []  # Where it runs, as a network policy's `to`. With none, it may be anywhere.

networkPolicy:
  enabled: true
  # Who may reach the HTTP port, besides pods here that have the label kvpeer/router.
  httpFrom:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}

# These two need the Prometheus Operator. `labels` are those that your Prometheus selects by.
podMonitor:
  enabled: false
  labels: {}
alerts:
  enabled: false
  labels: {}
