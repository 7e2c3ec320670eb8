# vLLM servers that attach to the node on their host. Set the image, the model and the count.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
spec:
  replicas: 2
  selector:
    matchLabels: {app: vllm}
  template:
    metadata:
      labels: {app: vllm}
    spec:
      nodeSelector: {kvpeer: "true"}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      securityContext:
        supplementalGroups: [5710]  # The node's group, which may use its socket.
      containers:
        - name: vllm
          image: kvpeer-vllm:0.2.0  # From deploy/engine.Dockerfile.
          command: [vllm, serve, HuggingFaceTB/SmolLM2-135M-Instruct]
          args:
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
