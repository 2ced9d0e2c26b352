{{/* The part of a pod's spec that all share. Takes (list $ VALUES), with the values of `coordinator` or `worker`. */}}
{{- define "shardline.pod" -}}
{{- $values := (first .).Values -}}
automountServiceAccountToken: false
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
{{- range $field, $value := omit (last .) "resources" "annotations" }}
{{- if $value }}
{{ $field }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}

{{- define "shardline.container" -}}
image: {{ print .Values.image.repository ":" (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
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
