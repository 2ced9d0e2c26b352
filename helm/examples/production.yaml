# Two to four 48 GB GPUs behind an Ingress, with a key, monitoring and autoscaling. Needs the Prometheus Operator,
# KEDA, and the Secrets `llm` and `llm-example-com`.
model: Qwen/Qwen3-30B-A3B-FP8
args:
  - --log-format=json
replicas: 2 # From two, an upgrade fails no request.
secrets:
  apiKeys:
    - {name: llm, key: api-key}
  hubToken: {name: llm, key: hub-token}
worker:
  resources:
    requests: {cpu: 4, memory: 16Gi}
  topologySpreadConstraints:
    - {maxSkew: 1, topologyKey: kubernetes.io/hostname, whenUnsatisfiable: ScheduleAnyway}
ingress:
  enabled: true
  host: llm.example.com
  tlsSecret: llm-example-com
serviceMonitor:
  enabled: true
autoscaling:
  enabled: true
  maxReplicas: 4
  prometheusUrl: http://prometheus-operated.monitoring.svc:9090
