{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "shardline.metadata" (list . "-coordinator" "coordinator") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "shardline.coordinatorSelector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000}, {port: 50051}]
    {{- if (.Values.kvEvents).enabled }}
    {{- /* An empty `from` would let everyone in. */}}
    {{- if not .Values.kvEvents.subscribers }}{{ fail "KV events hold prompts. Set kvEvents.subscribers to the gateway's pods." }}{{ end }}
    - ports: [{port: 5556}, {port: 5559}]
      from: {{ toJson .Values.kvEvents.subscribers }}
    {{- end }}
    - ports: [{port: 50052}]
      from:
        - podSelector:
            matchLabels: {{- include "shardline.selector" (list . "worker") | nindent 14 }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "shardline.metadata" (list . "-worker" "worker") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "shardline.selector" (list . "worker") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    # Any port: the rendezvous and NCCL choose their own, and authenticate no one.
    - from:
        - podSelector:
            matchLabels: {{- include "shardline.selector" (list . "worker") | nindent 14 }}
{{- end }}
