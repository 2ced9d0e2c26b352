{{/*
Not empty if each replica has a coordinator of its own, in the pod of its first host. A replica is then replaced as a
whole while the others serve. Otherwise all gangs share one coordinator, in a pod with no GPU.
*/}}
{{- define "shardline.perReplica" -}}
{{- $chosen := .Values.coordinator.perReplica -}}
{{- if ternary $chosen (gt (int .Values.replicas) 1) (kindIs "bool" $chosen) }}true{{ end -}}
{{- end }}

{{/* Selects the pods that hold a coordinator. */}}
{{- define "shardline.coordinatorSelector" -}}
{{- if include "shardline.perReplica" . -}}
{{ include "shardline.selector" (list . "worker") }}
shardline/host: "0"
{{- else -}}
{{ include "shardline.selector" (list . "coordinator") }}
{{- end -}}
{{- end }}

{{/* A lone coordinator refuses requests while it drains, so it must be brief. One of several can take its time. */}}
{{- define "shardline.drainSeconds" -}}
{{- $default := ternary 30 1800 (empty (include "shardline.perReplica" .)) -}}
{{ ternary $default .Values.drainSeconds (kindIs "invalid" .Values.drainSeconds) | int }}
{{- end }}

{{- define "shardline.drainDelaySeconds" -}}
{{ ternary 0 (.Values.drainDelaySeconds | default 15) (empty (include "shardline.perReplica" .)) | int }}
{{- end }}

{{- define "shardline.graceSeconds" -}}
{{ add (include "shardline.drainDelaySeconds" .) (include "shardline.drainSeconds" .) 30 }}
{{- end }}

{{- define "shardline.coordinatorVolumes" -}}
{{- with .Values.tls.secret }}
- {name: tls, secret: {secretName: {{ quote . }}}}
{{- end }}
{{- with .Values.secrets.apiKeyFile }}
- {name: keys, secret: {secretName: {{ quote .name }}, items: [{key: {{ quote .key }}, path: keys.yaml}]}}
{{- end }}
{{- end }}

{{- define "shardline.coordinator" -}}
{{- $scheme := ternary "HTTP" "HTTPS" (empty .Values.tls.secret) -}}
- name: coordinator
  {{- include "shardline.container" (list . .Values.coordinator) | nindent 2 }}
  command: [shardline, coordinator]
  args:
    - {{ include "shardline.literal" (toString .Values.model) }}
    - --host=0.0.0.0
    - --port=8000
    - --grpc-port=50051
    - --worker-port=50052
    - --device={{ ternary "cpu" "cuda" (empty .Values.gpuResource) }}
    {{- $stages := .Values.gang.stages | default 1 | int }}
    - --tensor-parallel-size={{ div (mul .Values.gang.hosts .Values.gang.ranksPerHost) $stages }}
    {{- if gt $stages 1 }}
    - --pipeline-parallel-size={{ $stages }}
    {{- end }}
    - --api-server-count={{ .Values.apiServerCount | default 1 | int }}
    - --drain-timeout={{ include "shardline.drainSeconds" . }}
    {{- if include "shardline.perReplica" . }}
    - --drain-delay={{ include "shardline.drainDelaySeconds" . }}
    - --peers={{ include "shardline.name" . }}-worker:50052
    {{- if .Values.tls.workerSecret }}
    - --mtls-server-name={{ include "shardline.name" . }}-join
    {{- end }}
    {{- end }}
    {{- if .Values.tls.secret }}
    - --ssl-certfile=/etc/shardline/tls/tls.crt
    - --ssl-keyfile=/etc/shardline/tls/tls.key
    {{- end }}
    {{- if .Values.secrets.apiKeyFile }}
    - --api-key-file=/etc/shardline/keys/keys.yaml
    {{- end }}
    {{- if .Values.publicMetrics }}
    - --public-metrics
    {{- end }}
    {{- if (.Values.kvEvents).enabled }}
    {{- $topic := print "kv@$(POD_IP):8000@" (.Values.kvEvents.model | default .Values.model | toString | replace "$" "$$") }}
    {{- $events := dict "enable_kv_cache_events" true "endpoint" "tcp://*:5556" "replay_endpoint" "tcp://*:5559" "topic" $topic }}
    {{- $_ := set $events "publish_keyed_tokens" .Values.kvEvents.publishKeyedTokens }}
    - {{ print "--kv-events-config=" (toJson $events) | toJson }}
    {{- end }}
    {{- range $name, $source := (.Values.lora).modules }}
    - {{ include "shardline.literal" (print "--lora-modules=" $name "=" $source) }}
    {{- end }}
    {{- if (.Values.lora).allowRuntimeUpdating }}
    - --enable-lora
    - --allow-runtime-lora-updating
    {{- end }}
    {{- with .Values.otlpTracesEndpoint }}
    - {{ include "shardline.literal" (print "--otlp-traces-endpoint=" .) }}
    {{- end }}
    {{- with include "shardline.mtlsArgs" . }}{{ nindent 4 . }}{{ end }}
    {{- range .Values.args }}
    - {{ include "shardline.literal" . }}
    {{- end }}
  env:
    {{- include "shardline.env" . | nindent 4 }}
    {{- if (.Values.kvEvents).enabled }}
    - name: POD_IP
      valueFrom: {fieldRef: {fieldPath: status.podIP}}
    {{- end }}
    {{- range $index, $entry := .Values.secrets.apiKeys }}
    - name: API_KEY_{{ $index }}
      valueFrom: {secretKeyRef: {{ toJson $entry }}}
    {{- end }}
    {{- with .Values.secrets.apiKeys }}
    # Starts with a space, so that an empty Secret differs from no keys.
    - name: SHARDLINE_API_KEY
      value: "{{ range $index, $_ := . }} $(API_KEY_{{ $index }}){{ end }}"
    {{- end }}
  ports:
    - {name: http, containerPort: 8000}
    - {name: grpc, containerPort: 50051}
    - {name: join, containerPort: 50052}
  # /health fails until the first gang serves, and the other probes wait for this one.
  startupProbe:
    httpGet: {path: /health, port: http, scheme: {{ $scheme }}}
    periodSeconds: 2
    timeoutSeconds: 2
    failureThreshold: {{ div (add1 .Values.startupSeconds) 2 }}
  livenessProbe:
    httpGet: {path: /health, port: http, scheme: {{ $scheme }}}
    periodSeconds: 10
    timeoutSeconds: 10
    failureThreshold: 6
  readinessProbe:
    httpGet: {path: /ready, port: http, scheme: {{ $scheme }}}
    periodSeconds: 2
    timeoutSeconds: 5
    failureThreshold: 2
  resources: {{ .Values.coordinator.resources | default dict | toJson }}
  volumeMounts:
    {{- include "shardline.volumeMounts" . | nindent 4 }}
    {{- if .Values.tls.secret }}
    - {name: tls, mountPath: /etc/shardline/tls, readOnly: true}
    {{- end }}
    {{- if .Values.secrets.apiKeyFile }}
    - {name: keys, mountPath: /etc/shardline/keys, readOnly: true}
    {{- end }}
{{- end }}
