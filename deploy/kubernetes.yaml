# A node on each GPU host, and vLLM servers that attach to the node on theirs.
# The lines marked EDIT are yours to set. README.md has the commands.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kvpeer
spec:
  selector:
    matchLabels: {app: kvpeer}
  # One at a time, so that a node that leaves has peers to give its blocks to.
  updateStrategy:
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
  minReadySeconds: 15  # Time for its engines to attach, and for DNS to name it.
  template:
    metadata:
      labels: {app: kvpeer}
    spec:
      nodeSelector: {kvpeer: "true"}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      terminationGracePeriodSeconds: 40  # The evacuation takes up to 20 s, and writes then drain.
      automountServiceAccountToken: false
      containers:
        - name: node
          image: registry.example.com/kvpeer:0.2.0  # EDIT
          command: [kvpeer, serve]
          args:
            - --socket=/run/kvpeer/node
            - --capacity=64GiB  # EDIT, with the memory below.
            - --listen=$(POD_IP):5710
            - --peers=dns://kvpeer:5710
            - --allow=10.244.0.0/16  # EDIT: the cluster's range of pod addresses.
            - --metrics=$(POD_IP):9710
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: KVPEER_SECRET
              valueFrom: {secretKeyRef: {name: kvpeer, key: secret}}
            - name: KVPEER_SECOND_SECRET  # Only while the secret is being changed.
              valueFrom: {secretKeyRef: {name: kvpeer, key: second, optional: true}}
          ports:
            - {name: control, containerPort: 5710}
            - {name: metrics, containerPort: 9710}
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 2
          # Three minutes. A restart loses the pool, while a stuck node only costs recomputing.
          livenessProbe:
            httpGet: {path: /livez, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 18
          resources:
            requests: {cpu: "2", memory: 66Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: socket, mountPath: /run/kvpeer}
      volumes:
        - name: socket
          hostPath: {path: /run/kvpeer, type: DirectoryOrCreate}
---
# The name behind dns://kvpeer:5710. It lists the nodes that are ready.
apiVersion: v1
kind: Service
metadata:
  name: kvpeer
spec:
  clusterIP: None
  selector: {app: kvpeer}
  ports:
    - {name: control, port: 5710}
---
# Prometheus finds the nodes here. A frozen node is not ready, and must still be scraped.
apiVersion: v1
kind: Service
metadata:
  name: kvpeer-metrics
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: kvpeer}
  ports:
    - {name: metrics, port: 9710}
---
# The secret does not cover the blocks in transit, so only nodes may reach one another.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: kvpeer
spec:
  podSelector:
    matchLabels: {app: kvpeer}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:  # On every port, since the data plane picks its own.
        - podSelector:
            matchLabels: {app: kvpeer}
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}  # EDIT: where Prometheus runs.
      ports:
        - {port: metrics}
  egress:
    - to:
        - podSelector:
            matchLabels: {app: kvpeer}
    - ports:
        - {port: 53, protocol: UDP}
        - {port: 53, protocol: TCP}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: llm
spec:
  replicas: 8  # EDIT
  selector:
    matchLabels: {app: llm}
  template:
    metadata:
      labels: {app: llm}
    spec:
      nodeSelector: {kvpeer: "true"}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: vllm
          image: registry.example.com/kvpeer:0.2.0  # EDIT
          command: [vllm, serve]
          args:
            - HuggingFaceTB/SmolLM2-135M-Instruct  # EDIT
            - --kv-transfer-config
            - >-
              {"kv_connector": "PeerConnector", "kv_connector_module_path": "tiering.vllm",
              "kv_role": "kv_both", "kv_connector_extra_config": {"attach": "/run/kvpeer/node"}}
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /health, port: http}
          # No limit on memory: a page of the pool counts against whoever writes it first.
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: socket, mountPath: /run/kvpeer}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: socket
          hostPath: {path: /run/kvpeer, type: DirectoryOrCreate}
        - name: shm
          emptyDir: {medium: Memory}
