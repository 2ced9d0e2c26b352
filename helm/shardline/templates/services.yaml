apiVersion: v1
kind: Service
metadata:
  {{- include "shardline.metadata" (list . "" "api") | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  # There is no other coordinator to try, and this one queues requests while a gang is formed again.
  publishNotReadyAddresses: true
  selector: {{- include "shardline.selector" (list . "coordinator") | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http, appProtocol: {{ ternary "http" "https" (empty .Values.tls.secret) }}}
    - {name: grpc, port: 50051, targetPort: grpc{{ if not .Values.tls.secret }}, appProtocol: kubernetes.io/h2c{{ end }}}
---
# Apart from the first, so that a load balancer never exposes it.
apiVersion: v1
kind: Service
metadata:
  {{- include "shardline.metadata" (list . "-join" "join") | nindent 2 }}
spec:
  # The coordinator is not ready until workers have joined through this.
  publishNotReadyAddresses: true
  selector: {{- include "shardline.selector" (list . "coordinator") | nindent 4 }}
  ports:
    - {name: join, port: 50052, targetPort: join, appProtocol: tcp}
