{{- if .Values.ingress.enabled }}
{{- /* Controllers' defaults would end a reply after a silent minute or less, and refuse a prompt of over 1 MB. */}}
{{- $annotations := dict
  "nginx.ingress.kubernetes.io/proxy-read-timeout" "3600"
  "nginx.ingress.kubernetes.io/proxy-send-timeout" "3600"
  "nginx.ingress.kubernetes.io/proxy-body-size" "16m"
  "nginx.ingress.kubernetes.io/proxy-buffering" "off"
  "nginx.ingress.kubernetes.io/backend-protocol" (ternary "HTTP" "HTTPS" (empty .Values.tls.secret))
  "nginx.org/proxy-read-timeout" "3600s"
  "nginx.org/proxy-send-timeout" "3600s"
  "nginx.org/client-max-body-size" "16m"
  "nginx.org/proxy-buffering" "false"
  "haproxy.org/timeout-server" "3600s"
  "haproxy.router.openshift.io/timeout" "3600s"
}}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "shardline.metadata" (list . "" "api") | nindent 2 }}
  annotations: {{- mergeOverwrite $annotations (.Values.ingress.annotations | default dict) | toYaml | nindent 4 }}
spec:
  {{- with .Values.ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with .Values.ingress.tlsSecret }}
  tls:
    - {secretName: {{ quote . }}, hosts: [{{ quote $.Values.ingress.host }}]}
  {{- end }}
  rules:
    - host: {{ quote .Values.ingress.host }}
      http:
        paths:
          - path: /v1
            pathType: Prefix
            backend:
              service: {name: {{ include "shardline.name" . | quote }}, port: {name: http}}
{{- end }}
