{{- if (.Values.serviceAccount).create }}
{{- $metadata := include "shardline.metadata" (list . "" "identity") | fromYaml }}
{{- $_ := set $metadata "name" (include "shardline.serviceAccount" .) }}
{{- $_ := set $metadata "annotations" (.Values.serviceAccount.annotations | default dict) }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- toYaml $metadata | nindent 2 }}
{{- end }}
