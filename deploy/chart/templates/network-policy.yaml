{{- if .Values.networkPolicy.enabled }}
{{- $v := .Values }}
{{- $ofNodes := include "kvpeer.ports" (dict "port" $v.ports.control "offset" $v.ports.dataOffset) }}
{{- $ofCommands := include "kvpeer.ports" (dict "port" $v.ports.commands "offset" $v.ports.dataOffset) }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "kvpeer.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "kvpeer.labels" . | nindent 6 }}
  policyTypes: [Ingress, Egress]
  # A command runs in a node's pod, or in one with the label kvpeer/command. Nodes dial it back.
  ingress:
    - from: &fleet
        - podSelector:
            matchLabels: {{- include "kvpeer.labels" . | nindent 14 }}
        - podSelector:
            matchLabels: {kvpeer/command: "true"}
      ports: &ports
        {{- $ofNodes | nindent 8 }}
        {{- $ofCommands | nindent 8 }}
    - from:
        - podSelector:
            matchLabels: {kvpeer/router: "true"}
        {{- range $v.networkPolicy.httpFrom }}
        - {{ toJson . }}
        {{- end }}
      ports:
        - {port: {{ int $v.ports.http }}}
  egress:
    - to: *fleet
      ports: *ports
    - ports:
        - {port: 53, protocol: UDP}
        - {port: 53, protocol: TCP}
    {{- if $v.redis.url }}
    - to: {{ toJson $v.redis.to }}
      ports:
        {{- range required "redis.ports is empty" $v.redis.ports }}
        - {port: {{ int . }}}
        {{- end }}
    {{- end }}
{{- end }}
