{{- $v := .Values }}
{{- $ip := ternary "[$(POD_IP)]" "$(POD_IP)" $v.ipv6 }}
{{- $secret := $v.existingSecret | default .Release.Name }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "kvpeer.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "kvpeer.labels" . | nindent 6 }}
  # One at a time, so that a node that leaves has peers to give its blocks to.
  updateStrategy:
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
  minReadySeconds: 15  # Time for its engines to attach, and for DNS to name it.
  template:
    metadata:
      labels: {{- include "kvpeer.labels" . | nindent 8 }}
      annotations:
        kvpeer/config: {{ include "kvpeer.config" . | sha256sum | quote }}  # A change restarts it.
    spec:
      nodeSelector: {{ toJson $v.nodeSelector }}
      tolerations: {{ toJson $v.tolerations }}
      imagePullSecrets: {{ toJson $v.image.pullSecrets }}
      priorityClassName: {{ include "kvpeer.priorityClass" . | quote }}
      # The evacuation comes first, and then the last writes to peers and to the disk.
      terminationGracePeriodSeconds: {{ add 20 (ceil (dig "evacuate_timeout_s" 20 $v.settings)) }}
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: {{ int $v.user }}
        runAsGroup: {{ int $v.group }}
        fsGroup: {{ int $v.group }}
        seccompProfile: {type: RuntimeDefault}
      {{- if $v.chownFolders }}
      initContainers:
        - name: chown
          image: {{ include "kvpeer.image" . }}
          command: [chown, "{{ int $v.user }}:{{ int $v.group }}", /run/kvpeer{{ if $v.disk.enabled }}, /var/cache/kvpeer{{ end }}]
          resources:
            requests: {cpu: 10m, memory: 16Mi}
          securityContext:
            runAsNonRoot: false
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [CHOWN]}
          volumeMounts:
            - {name: socket, mountPath: /run/kvpeer}
            {{- if $v.disk.enabled }}
            - {name: disk, mountPath: /var/cache/kvpeer}
            {{- end }}
      {{- end }}
      containers:
        - name: node
          image: {{ include "kvpeer.image" . }}
          command: [kvpeer, serve]
          args:
            - "--listen={{ $ip }}:{{ int $v.ports.control }}"
            - "--metrics={{ $ip }}:{{ int $v.ports.http }}"
          env:
            - {name: KVPEER_CONFIG, value: /etc/kvpeer/kvpeer.toml}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: KVPEER_SECRET
              valueFrom: {secretKeyRef: {name: {{ $secret }}, key: secret}}
            - name: KVPEER_SECOND_SECRET  # Only while the secret is being changed.
              valueFrom: {secretKeyRef: {name: {{ $secret }}, key: second, optional: true}}
            {{- if and $v.rdma.enabled $v.rdma.devices }}
            - {name: UCX_NET_DEVICES, value: {{ $v.rdma.devices | quote }}}
            {{- end }}
          ports:
            - {name: control, containerPort: {{ int $v.ports.control }}}
            - {name: data, containerPort: {{ add $v.ports.control $v.ports.dataOffset }}}
            - {name: http, containerPort: {{ int $v.ports.http }}}
          # A large disk takes long to read, and /livez passes meanwhile.
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          # Three minutes. A restart loses the pool, while a stuck node only costs recomputing.
          livenessProbe:
            httpGet: {path: /livez, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 18
          # A limit on its CPU would pause it, and its peers would take that for a stall.
          resources:
            {{- $memory := printf "%dMi" (int (mulf (addf $v.capacityGiB $v.overheadGiB) 1024)) }}
            requests: {cpu: {{ $v.cpu | quote }}, memory: {{ $memory }}}
            limits:
              memory: {{ $memory }}
              {{- if $v.rdma.enabled }}
              {{ $v.rdma.resource }}: 1
              {{- end }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: socket, mountPath: /run/kvpeer}
            - {name: config, mountPath: /etc/kvpeer, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            {{- if $v.disk.enabled }}
            - {name: disk, mountPath: /var/cache/kvpeer}
            {{- end }}
      volumes:
        - name: socket
          hostPath: {path: {{ $v.socketFolder | quote }}, type: DirectoryOrCreate}
        - name: config
          secret: {secretName: {{ .Release.Name }}-config, defaultMode: 288}  # 0440
        - name: tmp
          emptyDir: {}
        {{- if $v.disk.enabled }}
        - name: disk
          hostPath: {path: {{ $v.disk.folder | quote }}, type: DirectoryOrCreate}
        {{- end }}
---
# The name behind `peers`. It lists the nodes that are ready.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "kvpeer.labels" . | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- include "kvpeer.labels" . | nindent 4 }}
  ports:
    - {name: control, port: {{ int $v.ports.control }}}
    - {name: http, port: {{ int $v.ports.http }}}
{{- if $v.priorityClass.create }}
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: {{ include "kvpeer.priorityClass" . }}
  labels: {{- include "kvpeer.labels" . | nindent 4 }}
value: {{ int $v.priorityClass.value }}
description: kvpeer's nodes, which hold the cache of all of a host's engines.
{{- end }}
