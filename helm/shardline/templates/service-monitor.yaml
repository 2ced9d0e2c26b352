{{- if .Values.serviceMonitor.enabled }}
{{- $metadata := include "shardline.metadata" (list . "" "api") | fromYaml }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{- merge $metadata (dict "labels" (.Values.serviceMonitor.labels | default dict)) | toYaml | nindent 2 }}
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: {{- include "shardline.selector" (list . "api") | nindent 6 }}
  endpoints:
    - port: http
      interval: 15s
      {{- with .Values.secrets.apiKeys }}
      authorization:
        credentials: {{ first . | toJson }}
      {{- end }}
      {{- with .Values.tls.secret }}
      scheme: https
      tlsConfig:
        serverName: {{ include "shardline.serverName" $ | quote }}
        # The server's own chain, since not every issuer writes a ca.crt.
        ca: {secret: {name: {{ quote . }}, key: tls.crt}}
      {{- end }}
{{- end }}
