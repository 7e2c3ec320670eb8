# A Secret, since a Redis URL may have a password.
apiVersion: v1
kind: Secret
metadata:
  name: {{ .Release.Name }}-config
  labels: {{- include "kvpeer.labels" . | nindent 4 }}
stringData:
  kvpeer.toml: {{ include "kvpeer.config" . | quote }}
{{- if not .Values.existingSecret }}
{{- $kept := lookup "v1" "Secret" .Release.Namespace .Release.Name }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "kvpeer.labels" . | nindent 4 }}
data: {{ $kept.data | default (dict "secret" (randAlphaNum 48 | b64enc)) | toJson }}
{{- end }}
