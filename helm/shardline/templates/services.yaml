{{- $perReplica := include "shardline.perReplica" . -}}
apiVersion: v1
kind: Service
metadata:
  {{- include "shardline.metadata" (list . "" "api") | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  {{- if not $perReplica }}
  # There is no other coordinator to try, and this one queues requests while a gang is formed again.
  publishNotReadyAddresses: true
  {{- end }}
  selector: {{- include "shardline.coordinatorSelector" . | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http, appProtocol: {{ ternary "http" "https" (empty .Values.tls.secret) }}}
    - {name: grpc, port: 50051, targetPort: grpc{{ if not .Values.tls.secret }}, appProtocol: kubernetes.io/h2c{{ end }}}
---
# Apart from the first, so that a load balancer never exposes it.
apiVersion: v1
kind: Service
metadata:
  {{- include "shardline.metadata" (list . (ternary "-join" "-worker" (empty $perReplica)) "join") | nindent 2 }}
spec:
  {{- if $perReplica }}
  # Gives each coordinator's pod a name, for its gang's other hosts. Its own name lists them all, for --peers.
  clusterIP: None
  {{- end }}
  # The coordinator is not ready until workers have joined through this.
  publishNotReadyAddresses: true
  selector: {{- include "shardline.coordinatorSelector" . | nindent 4 }}
  ports:
    - {name: join, port: 50052, targetPort: join, appProtocol: tcp}
