{{- define "kvpeer.labels" -}}
app.kubernetes.io/name: kvpeer
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "kvpeer.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "kvpeer.priorityClass" -}}
{{ .Values.priorityClass.name | default (ternary .Release.Name "" .Values.priorityClass.create) }}
{{- end }}

{{- define "kvpeer.config" -}}
{{- $v := .Values }}
{{- $dns := printf "dns://%s.%s.svc:%d" .Release.Name .Release.Namespace (int $v.ports.control) }}
{{- $config := dict
    "socket" "/run/kvpeer/node"
    "socket_mode" "660"
    "capacity" (printf "%dMiB" (int (mulf $v.capacityGiB 1024)))
    "peers" ($v.redis.url | default $dns)
    "data_port_offset" (int $v.ports.dataOffset)
    "log_format" $v.logFormat
    "commands" (dict "listen" (printf ":%d" (int $v.ports.commands))) }}
{{- if $v.disk.enabled }}
{{- $config = merge $config (dict "disk" "/var/cache/kvpeer" "disk_capacity" $v.disk.capacity) }}
{{- end }}
{{- range $name, $_ := $v.settings }}
{{- if or (hasKey $config $name) (has $name (list "listen" "metrics" "disk" "disk_capacity")) }}
{{- fail (printf "settings.%s is set by the chart: see values.yaml" $name) }}
{{- end }}
{{- end }}
{{- toToml (mergeOverwrite $config $v.settings) }}
{{- end }}

{{- /* A control port, and the port of its blocks. */}}
{{- define "kvpeer.ports" -}}
- {port: {{ int .port }}}
- {port: {{ add .port .offset }}}
{{- end }}
