{{/* In these, VALUES are those of `coordinator` or `worker`, and SELECTOR is the pods' own labels as YAML. */}}

{{/* Takes VALUES. The pods' workload gets them too, which is where Kueue looks. */}}
{{- define "shardline.labels" -}}
{{- with .labels }}{{ toYaml . }}{{ end -}}
{{- end }}

{{/* Takes (list SELECTOR VALUES). */}}
{{- define "shardline.podMetadata" -}}
labels:
  {{- first . | nindent 2 }}
  {{- include "shardline.labels" (last .) | nindent 2 }}
{{- with (last .).annotations }}
annotations: {{ toJson . }}
{{- end }}
{{- end }}

{{- define "shardline.serviceAccount" -}}
{{- with .Values.serviceAccount }}{{ .name | default (ternary (include "shardline.name" $) "" (eq .create true)) }}{{ end -}}
{{- end }}

{{/* The part of a pod's spec that all share. Takes (list $ SELECTOR VALUES). */}}
{{- define "shardline.pod" -}}
{{- $values := (first .).Values -}}
{{- $selector := dict "matchLabels" (index . 1 | fromYaml) -}}
automountServiceAccountToken: false
{{- with include "shardline.serviceAccount" (first .) }}
serviceAccountName: {{ quote . }}
{{- end }}
enableServiceLinks: false
# Makes the pause container process 1, which reaps orphans and leaves signals their usual meaning.
shareProcessNamespace: true
securityContext: {{- toYaml ($values.podSecurityContext | default dict) | nindent 2 }}
{{- with $values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- if (last .).hostNetwork }}
dnsPolicy: ClusterFirstWithHostNet
{{- end }}
{{- with (last .).topologySpreadConstraints }}
topologySpreadConstraints:
  {{- range . }}
  - {{ ternary . (set (deepCopy .) "labelSelector" $selector) (hasKey . "labelSelector") | toJson }}
  {{- end }}
{{- end }}
{{- $elsewhere := list "resources" "annotations" "labels" "securityContext" "topologySpreadConstraints" "perReplica" }}
{{- range $field, $value := last . }}
{{- if and $value (not (has $field $elsewhere)) }}
{{ $field }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes (list $ VALUES). */}}
{{- define "shardline.container" -}}
{{- $image := (first .).Values.image -}}
{{- $strict := dict "readOnlyRootFilesystem" true "allowPrivilegeEscalation" false "capabilities" (dict "drop" (list "ALL")) -}}
{{- $given := deepCopy ((last .).securityContext | default dict) -}}
{{- if $given.privileged }}{{ $_ := unset $strict "allowPrivilegeEscalation" }}{{ end -}}
image: {{ print $image.repository ":" ($image.tag | default (first .).Chart.AppVersion) | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext: {{ mergeOverwrite $strict $given | toJson }}
{{- end }}

{{/* The environment of the coordinator and the workers. */}}
{{- define "shardline.env" -}}
{{- $defaults := dict "HOME" "/tmp" "HF_HOME" "/cache" "TRITON_CACHE_DIR" "/cache/triton" "SHARDLINE_CACHE_DIR" "/cache/shardline" -}}
{{- /* torch asks for the user's name, and the uid may have no entry in /etc/passwd. */ -}}
{{- $_ := set $defaults "USER" "shardline" -}}
{{- range .Values.env }}{{ $_ := unset $defaults .name }}{{ end -}}
{{- $generated := dict "name" (print (include "shardline.name" .) "-join") "key" "token" -}}
- name: SHARDLINE_JOIN_TOKEN
  valueFrom: {secretKeyRef: {{ .Values.secrets.joinToken | default $generated | toJson }}}
{{- with .Values.secrets.hubToken }}
- name: HF_TOKEN
  valueFrom: {secretKeyRef: {{ toJson . }}}
{{- end }}
{{- range $name, $value := $defaults }}
- {name: {{ $name }}, value: {{ $value }}}
{{- end }}
{{- range .Values.env }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{- define "shardline.mtlsArgs" -}}
{{- if .Values.tls.workerSecret -}}
- --mtls-certfile=/etc/shardline/mtls/tls.crt
- --mtls-keyfile=/etc/shardline/mtls/tls.key
- --mtls-ca-certs=/etc/shardline/mtls/ca.crt
{{- end }}
{{- end }}

{{- define "shardline.volumeMounts" -}}
- {name: tmp, mountPath: /tmp}
- {name: cache, mountPath: /cache}
{{- if .Values.tls.workerSecret }}
- {name: mtls, mountPath: /etc/shardline/mtls, readOnly: true}
{{- end }}
{{- range .Values.volumeMounts }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{/* Each kind of pod adds a `cache` of its own, unless they share a claim. */}}
{{- define "shardline.volumes" -}}
- {name: tmp, emptyDir: {}}
{{- with .Values.cache.existingClaim }}
- {name: cache, persistentVolumeClaim: {claimName: {{ quote . }}}}
{{- end }}
{{- with .Values.tls.workerSecret }}
- {name: mtls, secret: {secretName: {{ quote . }}}}
{{- end }}
{{- range .Values.volumes }}
- {{ toJson . }}
{{- end }}
{{- end }}
