{{- /*
One StatefulSet for each host of a gang: gang N is pod N of every set. The sets replace their pods in the same order,
and a pod is ready only once its whole gang has loaded, so an upgrade takes one gang at a time and needs no spare GPU.
With all hosts in one set, a new pod would wait for a partner that the set replaces only after it is ready.
*/ -}}
{{- $name := include "shardline.name" . }}
{{- $perReplica := include "shardline.perReplica" . }}
{{- $ownClaims := and .Values.cache.size (not .Values.cache.existingClaim) }}
{{- $resources := deepCopy (.Values.worker.resources | default dict) }}
{{- with .Values.gpuResource }}
{{- $resources = merge $resources (dict "limits" (dict . (int $.Values.gang.ranksPerHost))) }}
{{- end }}
{{- range $host := until (int .Values.gang.hosts) }}
{{- with $ }}
{{- $selector := printf "%s\nshardline/host: \"%d\"" (include "shardline.selector" (list . "worker")) $host }}
{{- $hasCoordinator := and $perReplica (eq $host 0) }}
{{- $pod := deepCopy .Values.worker }}
{{- if $hasCoordinator }}
  {{- $pod = merge $pod (deepCopy (pick .Values.coordinator "labels" "annotations")) }}
  {{- $_ := set $pod "initContainers" (concat ($pod.initContainers | default list) (.Values.coordinator.initContainers | default list) | uniq) }}
{{- end }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "shardline.metadata" (list . (printf "-worker-%d" $host) "worker") | nindent 2 }}
    {{- include "shardline.labels" $pod | nindent 4 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ int .Values.replicas }}
  {{- end }}
  serviceName: {{ $name }}-worker
  podManagementPolicy: Parallel
  updateStrategy: {type: RollingUpdate}
  {{- if $perReplica }}
  # Load balancers find the new replica before the next one leaves.
  minReadySeconds: {{ include "shardline.drainDelaySeconds" . }}
  {{- end }}
  selector:
    matchLabels: {{- $selector | nindent 6 }}
  template:
    metadata: {{- include "shardline.podMetadata" (list $selector $pod) | nindent 6 }}
    spec:
      {{- include "shardline.pod" (list . $selector $pod) | nindent 6 }}
      terminationGracePeriodSeconds: {{ include "shardline.graceSeconds" . }}
      containers:
        - name: worker
          {{- include "shardline.container" (list . $pod) | nindent 10 }}
          command: [shardline, worker]
          args:
            {{- if $hasCoordinator }}
            - --coordinator=127.0.0.1:50052
            {{- else if $perReplica }}
            - --coordinator={{ $name }}-worker-0-$(POD_INDEX).{{ $name }}-worker:50052
            {{- else }}
            - --coordinator={{ $name }}-join:50052
            {{- end }}
            {{- if and $perReplica .Values.tls.workerSecret }}
            - --mtls-server-name={{ $name }}-join
            {{- end }}
            - --ranks={{ int .Values.gang.ranksPerHost }}
            - --gang=$(POD_INDEX)
            - --name=$(POD_NAME)
            - --advertise-address=$(POD_IP)
            # The pod holds its GPUs either way, so the weights may as well outlast the new coordinator's image pull.
            - --grace-period=3600
            - --ready-file=/tmp/ready
            - --alive-file=/tmp/alive
            {{- if regexMatch "(^| )--log[-_]f[a-z]*[= ]json" (join " " .Values.args) }}
            - --log-format=json
            {{- end }}
            {{- with include "shardline.mtlsArgs" . }}{{ nindent 12 . }}{{ end }}
          env:
            - name: POD_INDEX
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}}
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            # The host KV cache stays within it. Kubernetes gives the limit if there is no request, or else 0.
            - name: SHARDLINE_MEMORY_REQUEST
              valueFrom: {resourceFieldRef: {containerName: worker, resource: requests.memory, divisor: "1"}}
            {{- include "shardline.env" . | nindent 12 }}
          # The alive file is touched every second, even during a load. Stuck ranks are the coordinator's to find.
          startupProbe:
            exec: {command: [test, -e, /tmp/alive]}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 150
          livenessProbe:
            exec: {command: [sh, -c, "find /tmp/alive -mmin -1 | grep -q ."]}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            exec: {command: [test, -e, /tmp/ready]}
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{ toJson $resources }}
          volumeMounts:
            {{- include "shardline.volumeMounts" . | nindent 12 }}
            - {name: shm, mountPath: /dev/shm}
        {{- if $hasCoordinator }}
        {{- include "shardline.coordinator" . | nindent 8 }}
        {{- end }}
      volumes:
        {{- include "shardline.volumes" . | nindent 8 }}
        {{- if $hasCoordinator }}
        {{- include "shardline.coordinatorVolumes" . | nindent 8 }}
        {{- end }}
        # NCCL needs more than a container's 64 MB.
        - {name: shm, emptyDir: {medium: Memory}}
        {{- if not (or $ownClaims .Values.cache.existingClaim) }}
        - {name: cache, emptyDir: {}}
        {{- end }}
  {{- if $ownClaims }}
  volumeClaimTemplates:
    - metadata: {name: cache}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: {{ .Values.cache.size }}}}
        {{- with .Values.cache.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
  {{- end }}
{{- end }}
{{- end }}
