{{- if not (include "shardline.perReplica" .) }}
{{- $selector := include "shardline.selector" (list . "coordinator") }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "shardline.metadata" (list . "-coordinator" "coordinator") | nindent 2 }}
    {{- include "shardline.labels" .Values.coordinator | nindent 4 }}
spec:
  replicas: 1
  # A second coordinator would never become ready, since the workers stay with the first.
  strategy: {type: Recreate}
  progressDeadlineSeconds: {{ add .Values.startupSeconds (include "shardline.drainSeconds" .) 600 }}
  selector:
    matchLabels: {{- $selector | nindent 6 }}
  template:
    metadata: {{- include "shardline.podMetadata" (list $selector .Values.coordinator) | nindent 6 }}
    spec:
      {{- include "shardline.pod" (list . $selector .Values.coordinator) | nindent 6 }}
      terminationGracePeriodSeconds: {{ include "shardline.graceSeconds" . }}
      containers: {{- include "shardline.coordinator" . | nindent 8 }}
      volumes:
        {{- include "shardline.volumes" . | nindent 8 }}
        {{- if not .Values.cache.existingClaim }}
        - {name: cache, emptyDir: {}}
        {{- end }}
        {{- include "shardline.coordinatorVolumes" . | nindent 8 }}
{{- end }}
