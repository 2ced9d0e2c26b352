{{- $scheme := ternary "HTTP" "HTTPS" (empty .Values.tls.secret) -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "shardline.metadata" (list . "-coordinator" "coordinator") | nindent 2 }}
spec:
  replicas: 1
  # A second coordinator would never become ready, since the workers stay with the first.
  strategy: {type: Recreate}
  progressDeadlineSeconds: {{ add .Values.startupSeconds .Values.drainSeconds 600 }}
  selector:
    matchLabels: {{- include "shardline.selector" (list . "coordinator") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "shardline.selector" (list . "coordinator") | nindent 8 }}
      {{- with .Values.coordinator.annotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      {{- include "shardline.pod" (list . .Values.coordinator) | nindent 6 }}
      terminationGracePeriodSeconds: {{ add .Values.drainSeconds 30 }}
      containers:
        - name: coordinator
          {{- include "shardline.container" . | nindent 10 }}
          command: [shardline, coordinator]
          args:
            - {{ include "shardline.literal" (toString .Values.model) }}
            - --host=0.0.0.0
            - --port=8000
            - --grpc-port=50051
            - --worker-port=50052
            - --device={{ ternary "cpu" "cuda" (empty .Values.gpuResource) }}
            - --tensor-parallel-size={{ mul .Values.gang.hosts .Values.gang.ranksPerHost }}
            - --api-server-count={{ .Values.apiServerCount | default 1 | int }}
            - --drain-timeout={{ int .Values.drainSeconds }}
            {{- if .Values.tls.secret }}
            - --ssl-certfile=/etc/shardline/tls/tls.crt
            - --ssl-keyfile=/etc/shardline/tls/tls.key
            {{- end }}
            {{- with include "shardline.mtlsArgs" . }}{{ nindent 12 . }}{{ end }}
            {{- range .Values.args }}
            - {{ include "shardline.literal" . }}
            {{- end }}
          env:
            {{- include "shardline.env" . | nindent 12 }}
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
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{ .Values.coordinator.resources | default dict | toJson }}
          volumeMounts:
            {{- include "shardline.volumeMounts" . | nindent 12 }}
            {{- if .Values.tls.secret }}
            - {name: tls, mountPath: /etc/shardline/tls, readOnly: true}
            {{- end }}
      volumes:
        {{- include "shardline.volumes" . | nindent 8 }}
        {{- if not .Values.cache.existingClaim }}
        - {name: cache, emptyDir: {}}
        {{- end }}
        {{- with .Values.tls.secret }}
        - {name: tls, secret: {secretName: {{ quote . }}}}
        {{- end }}
