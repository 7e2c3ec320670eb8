# SGLang servers that attach to the node on their host. Set the image, the model and the count.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: sglang
spec:
  replicas: 2
  selector:
    matchLabels: {app: sglang}
  template:
    metadata:
      labels: {app: sglang}
    spec:
      nodeSelector: {kvpeer: "true"}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      securityContext:
        supplementalGroups: [5710]  # The node's group, which may use its socket.
      containers:
        - name: sglang
          image: kvpeer-sglang:0.2.0  # From deploy/engine.Dockerfile.
          command: [python3, -m, sglang.launch_server, --host=0.0.0.0, --port=8000]
          args:
            - --model-path=HuggingFaceTB/SmolLM2-135M-Instruct
            - --page-size=64
            - --enable-hierarchical-cache
            - --hicache-storage-backend=dynamic
            - --hicache-storage-backend-extra-config
            - >-
              {"backend_name": "kvpeer", "module_path": "tiering.sglang", "class_name": "PeerStorage",
              "interface_v1": 1, "hicache_storage_pass_prefix_keys": true,
              "kvpeer": {"attach": "/run/kvpeer/node"}}
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /health, port: http}
          # No limit on memory: a page of the pool counts against whoever writes it first.
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: socket, mountPath: /run/kvpeer}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: socket
          hostPath: {path: /run/kvpeer, type: DirectoryOrCreate}
        - name: shm
          emptyDir: {medium: Memory}
