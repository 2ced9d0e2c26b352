{{/*
The release's name, if it can start every other name: a Service's begins with a letter and has no dots, and a
StatefulSet's has at most 52 characters. Any other gets a hash, which keeps similar names apart.
*/}}
{{- define "shardline.name" -}}
{{- if regexMatch "^[a-z][a-z0-9-]{0,39}$" .Release.Name -}}
{{ .Release.Name }}
{{- else -}}
{{- $stem := regexReplaceAll "^[0-9]" .Release.Name "r${0}" | replace "." "-" | trunc 31 -}}
{{ $stem }}-{{ sha256sum .Release.Name | trunc 8 }}
{{- end -}}
{{- end }}

{{/* Takes (list $ COMPONENT). Pods carry only these, so that a new chart version alone restarts none. */}}
{{- define "shardline.selector" -}}
app.kubernetes.io/name: shardline
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* Takes (list $ SUFFIX COMPONENT). Ends inside `labels`. */}}
{{- define "shardline.metadata" -}}
{{- $root := first . -}}
name: {{ print (include "shardline.name" $root) (index . 1) | quote }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- include "shardline.selector" . | nindent 2 }}
  app.kubernetes.io/managed-by: {{ $root.Release.Service }}
  helm.sh/chart: {{ print $root.Chart.Name "-" $root.Chart.Version | replace "+" "_" | quote }}
{{- end }}

{{- define "shardline.serverName" -}}
{{ .Values.tls.serverName | default (printf "%s.%s.svc" (include "shardline.name" .) .Release.Namespace) }}
{{- end }}

{{/* Text that reaches the process as it is. Kubernetes would expand $(NAME), and halve $$. */}}
{{- define "shardline.literal" -}}
{{ replace "$" "$$" . | toJson }}
{{- end }}
