{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name }}
  labels: {{ include "kvpeer.labels" . | fromYaml | merge .Values.podMonitor.labels | toJson }}
spec:
  jobLabel: app.kubernetes.io/name  # The alerts and the dashboard look for the job "kvpeer".
  selector:
    matchLabels: {{- include "kvpeer.labels" . | nindent 6 }}
  podMetricsEndpoints:
    - {port: http, interval: 15s}
{{- end }}
{{- if .Values.alerts.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .Release.Name }}
  labels: {{ include "kvpeer.labels" . | fromYaml | merge .Values.alerts.labels | toJson }}
spec: {{- .Files.Get "alerts.yaml" | nindent 2 }}
{{- end }}
