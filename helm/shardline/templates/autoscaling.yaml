{{- if .Values.autoscaling.enabled }}
{{- $name := include "shardline.name" . }}
{{- $series := printf "{namespace=%q,service=%q}" .Release.Namespace $name }}
{{- range $host := until (int .Values.gang.hosts) }}
{{- with $ }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "shardline.metadata" (list . (printf "-worker-%d" $host) "worker") | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: StatefulSet, name: {{ $name }}-worker-{{ $host }}}
  minReplicaCount: {{ int .Values.replicas }}
  maxReplicaCount: {{ int .Values.autoscaling.maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown: {stabilizationWindowSeconds: {{ ternary 600 60 (eq $host 0) }}}
  triggers:
    {{- if eq $host 0 }}
    - type: prometheus
      metadata:
        serverAddress: {{ quote .Values.autoscaling.prometheusUrl }}
        # Running requests count too. The queue alone is empty as soon as there are enough gangs, and they would go.
        query: {{ printf "sum(shardline_requests_waiting%s + shardline_requests_running%s)" $series $series | quote }}
        threshold: {{ int .Values.autoscaling.requestsPerReplica | quote }}
        # While the coordinator is away, keep the gangs that there are.
        ignoreNullValues: "false"
    {{- else }}
    # The other hosts copy the first one's count. Sampling the queue for themselves, they could disagree with it.
    - type: kubernetes-workload
      metadata:
        podSelector: app.kubernetes.io/name=shardline,app.kubernetes.io/instance={{ .Release.Name }},shardline/host=0
        value: "1"
    {{- end }}
{{- end }}
{{- end }}
{{- end }}
