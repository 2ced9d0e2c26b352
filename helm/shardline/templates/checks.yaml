{{- /* What values.schema.json cannot say, or cannot explain. Renders nothing. */ -}}
{{- $_ := required "Set model to a Hugging Face Hub name or a folder, such as --set model=Qwen/Qwen3-8B." .Values.model }}

{{- $instead := dict
  "--tensor-parallel-size" "Set gang.ranksPerHost and gang.hosts"
  "-tp" "Set gang.ranksPerHost and gang.hosts"
  "--data-parallel-size" "Set replicas"
  "-dp" "Set replicas"
  "--model" "Set model"
  "--device" "Set gpuResource, which is empty for CPUs"
  "--drain-timeout" "Set drainSeconds"
  "--shutdown-timeout" "Set drainSeconds"
  "--drain-delay" "Set drainDelaySeconds"
  "--config" "Give each of its flags an item of args"
  "--hf-token" "Put the token in a Secret, and set secrets.hubToken"
  "--api-key" "Put the key in a Secret, and set secrets.apiKeys"
  "--join-token" "Put the token in a Secret, and set secrets.joinToken"
  "--ssl-certfile" "Set tls.secret"
  "--ssl-keyfile" "Set tls.secret"
  "--mtls-certfile" "Set tls.workerSecret"
  "--mtls-keyfile" "Set tls.workerSecret"
  "--mtls-ca-certs" "Set tls.workerSecret"
  "--port" "The chart fixes the ports"
  "--grpc-port" "The chart fixes the ports"
  "--worker-port" "The chart fixes the ports"
}}
{{- range .Values.args }}
  {{- $flag := regexFind "^-[td]p|^--[a-z][a-z0-9_-]*" . }}
  {{- /* The command takes underscores, and the start of a flag for the whole. */}}
  {{- range $name, $fix := $instead }}
    {{- if and $flag (hasPrefix (replace "_" "-" $flag) $name) }}
      {{- fail (printf "Remove %s from args. %s." $flag $fix) }}
    {{- end }}
  {{- end }}
  {{- if regexMatch "^--?[a-zA-Z][\\w.+-]*\\s" . }}
    {{- fail (printf "In args, %q is one argument. Join a flag to its value with =, or give each an item." .) }}
  {{- end }}
{{- end }}

{{- $stages := .Values.gang.stages | default 1 | int }}
{{- $ranks := mul .Values.gang.hosts .Values.gang.ranksPerHost }}
{{- if mod $ranks $stages }}
  {{- fail (printf "gang.stages is %d. It must divide the gang's %d ranks, as gang.hosts does." $stages $ranks) }}
{{- end }}
{{- with regexFind "(^| )(-pp|--pipe[a-z_-]*)[= ]?[0-9]+" (join " " .Values.args) }}
  {{- if ne (regexFind "[0-9]+$" . | int) $stages }}
    {{- fail "Remove --pipeline-parallel-size from args. Set gang.stages." }}
  {{- end }}
{{- end }}

{{- $secrets := dict "SHARDLINE_API_KEY" "apiKeys" "VLLM_API_KEY" "apiKeys" "SHARDLINE_JOIN_TOKEN" "joinToken" "HF_TOKEN" "hubToken" }}
{{- range .Values.env }}
  {{- if hasKey $secrets .name }}
    {{- fail (printf "Remove %s from env. Put it in a Secret, and set secrets.%s." .name (get $secrets .name)) }}
  {{- end }}
{{- end }}

{{- range .Values.worker.resources }}
  {{- range $resource, $_ := . }}
    {{- if or (eq $resource $.Values.gpuResource) (hasSuffix "/gpu" $resource) }}
      {{- fail (printf "Remove %s from worker.resources. Each pod gets gang.ranksPerHost of gpuResource." $resource) }}
    {{- end }}
  {{- end }}
{{- end }}

{{- range $part := list "coordinator" "worker" }}
  {{- range $label, $_ := (get $.Values $part).labels }}
    {{- if regexMatch "^(app.kubernetes.io/(name|instance|component|managed-by)|helm.sh/chart|shardline/host)$" $label }}
      {{- fail (printf "Remove %s from %s.labels. The chart sets it." $label $part) }}
    {{- end }}
  {{- end }}
{{- end }}

{{- if and (.Values.serviceAccount).annotations (not .Values.serviceAccount.create) }}
  {{- fail "serviceAccount.annotations need serviceAccount.create. Or annotate your own account." }}
{{- end }}

{{- if and (hasPrefix "/cache/" (toString .Values.model)) (not .Values.cache.existingClaim) }}
  {{- fail "model is a folder in /cache, which starts empty. Set cache.existingClaim to the claim that holds it." }}
{{- end }}

{{- if and .Values.cache.storageClass (or .Values.cache.existingClaim (not .Values.cache.size)) }}
  {{- fail "cache.storageClass has no effect with cache.existingClaim or an empty cache.size. Remove one of them." }}
{{- end }}

{{- if and .Values.secrets.apiKeyFile (not .Values.secrets.apiKeys) }}
  {{- fail "secrets.apiKeyFile needs an operator's key in secrets.apiKeys too, for `helm test` and the ServiceMonitor." }}
{{- end }}

{{- if and .Values.tls.serverName (not .Values.tls.secret) }}
  {{- fail "tls.serverName does not turn TLS on. Set tls.secret too." }}
{{- end }}

{{- if and .Values.ingress.enabled (not .Values.ingress.host) }}
  {{- fail "ingress.enabled needs ingress.host, such as llm.example.com." }}
{{- end }}

{{- with .Values.autoscaling }}
  {{- if not .enabled }}
  {{- else if not (and $.Values.serviceMonitor.enabled .prometheusUrl) }}
    {{- fail "Autoscaling reads the queue from Prometheus. Set serviceMonitor.enabled and autoscaling.prometheusUrl." }}
  {{- else if or (lt (int $.Values.replicas) 1) (gt (int $.Values.replicas) (int .maxReplicas)) }}
    {{- fail (printf "With autoscaling, replicas is the fewest gangs. It is %d, and must be from 1 to autoscaling.maxReplicas (%d)." (int $.Values.replicas) (int .maxReplicas)) }}
  {{- else if and (gt (int $.Values.gang.hosts) 1) (gt (int .maxReplicas) 9) }}
    {{- fail "With several gang.hosts, autoscaling.maxReplicas must be at most 9. Kubernetes ignores changes of 10% or less, which would leave part of a gang behind." }}
  {{- end }}
{{- end }}
