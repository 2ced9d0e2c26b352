{{- if not .Values.secrets.joinToken }}
{{- /* A new token on each upgrade would lock the running workers out of the next coordinator. */}}
{{- $installed := lookup "v1" "Secret" .Release.Namespace (print (include "shardline.name" .) "-join") }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "shardline.metadata" (list . "-join" "join") | nindent 2 }}
data:
  token: {{ dig "data" "token" (randAlphaNum 48 | b64enc) $installed | quote }}
{{- end }}
