apiVersion: v1
kind: Pod
metadata:
  {{- include "shardline.metadata" (list . "-test" "test") | nindent 2 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  {{- $placement := pick .Values.coordinator "nodeSelector" "tolerations" "priorityClassName" "runtimeClassName" }}
  {{- include "shardline.pod" (list . "{}" $placement) | nindent 2 }}
  restartPolicy: Never
  containers:
    - name: test
      {{- include "shardline.container" (list . .Values.coordinator) | nindent 6 }}
      command: [python, -c, {{ include "shardline.literal" (.Files.Get "files/ask.py") }}]
      env:
        - name: URL
          value: {{ ternary "http" "https" (empty .Values.tls.secret) }}://{{ include "shardline.name" . }}:8000
        {{- with .Values.secrets.apiKeys }}
        - name: API_KEY
          valueFrom: {secretKeyRef: {{ first . | toJson }}}
        {{- end }}
        {{- with .Values.tls.secret }}
        - name: SERVER_NAME
          value: {{ include "shardline.serverName" $ | quote }}
        - name: CERTIFICATE
          valueFrom: {secretKeyRef: {name: {{ quote . }}, key: tls.crt}}
        {{- end }}
      resources:
        requests: {cpu: 100m, memory: 128Mi}
        limits: {cpu: 1, memory: 256Mi}
