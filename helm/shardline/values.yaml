# Required: a Hugging Face Hub name, or a folder in cache.existingClaim (/cache/...) or in one of `volumes`.
model: ""

# More flags for `shardline coordinator`, which hands the workers theirs. For example: [--max-model-len=32K]
args: []

lora:
  modules: {} # NAME: a Hub name, or a folder that the coordinator and all workers have, such as in one of `volumes`.
  allowRuntimeUpdating: false # Let operators load and unload adapters. Each coordinator must be told, at every start.

# No image is published. Build deploy/Dockerfile, and push it where the cluster can pull it.
image:
  repository: shardline
  tag: "" # Empty for the chart's appVersion.
  pullPolicy: IfNotPresent
  pullSecrets: [] # Names of Secrets.

# Gangs, each of which holds one copy of the model. With autoscaling, the fewest.
replicas: 1

# A gang is `hosts` pods with one rank on each of their GPUs. The tensor-parallel size is the product,
# divided by the pipeline `stages`. With a stage on each host, no all-reduce crosses the network.
gang:
  hosts: 1
  ranksPerHost: 1
  stages: 1

# What each rank takes one of. Empty to run on CPUs.
gpuResource: nvidia.com/gpu

# How long the first gang may take to be scheduled, download and load, before the coordinator is started again.
startupSeconds: 7200
# How long running requests get to finish when a pod is told to stop. Null is 30, or 1800 with a coordinator per replica.
drainSeconds: null
# With a coordinator per replica, how long your load balancer may take to notice that a pod has come or is going.
drainDelaySeconds: 15

# Entries of Secrets that you have made, each as {name: SECRET, key: ENTRY}.
secrets:
  apiKeys: [] # One key an entry. With none, the API is open. The ServiceMonitor and `helm test` send the first.
  apiKeyFile: {} # Tenants and their keys, as for --api-key-file. A change to it restarts nothing.
  hubToken: {}
  joinToken: {} # If empty, one is generated and kept across upgrades. Set it if you deploy with `helm template`.

tls:
  secret: "" # A Secret with tls.crt and tls.key: HTTP and gRPC then use TLS.
  serverName: "" # A name in that certificate, for the ServiceMonitor and `helm test`. Empty for RELEASE.NAMESPACE.svc.
  workerSecret: "" # A Secret with tls.crt, tls.key and ca.crt: mutual TLS between coordinator and workers.

# Weights, compiled kernels and tuned tables, at /cache.
cache:
  size: 100Gi # Each worker pod gets a claim of its own. Empty for a folder that goes with the pod.
  storageClass: ""
  existingClaim: "" # In their place, one claim for all pods. It must be ReadWriteMany, unless they share a node.

# The coordinator's processes that serve HTTP and gRPC. Add a core and 512Mi to its resources for each one more.
apiServerCount: 1

# Serve /metrics without a key, less the tenants' series, for a gateway's endpoint picker.
publicMetrics: false

# Tell a gateway which prefixes are cached, on ports 5556 and 5559 (replay). See docs/gateways.md.
kvEvents:
  enabled: false
  model: "" # The name by which requests ask for the model, if it is not `model`.
  publishKeyedTokens: false # Include the tokens of requests with an API key. Any subscriber can read them.
  subscribers: [] # Who may connect, as the `from` of a NetworkPolicy.

# An OpenTelemetry collector, such as grpc://collector:4317 or http://collector:4318/v1/traces. Put OTEL_* in `env`.
otlpTracesEndpoint: ""

coordinator:
  # True puts a coordinator in each gang's first pod, so that upgrades and crashes cause no outage. False shares one
  # among all gangs. Null is true from two replicas. Changing from one to the other interrupts the service.
  perReplica: null
  resources:
    requests: {cpu: 1, memory: 1Gi}
  securityContext: {} # The container's, over a read-only root and no capabilities.
  labels: {}
  annotations: {}
  initContainers: []
  # These place a shared coordinator only.
  schedulerName: ""
  topologySpreadConstraints: []
  hostNetwork: false
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""

worker:
  # The host KV cache takes under half of the memory requested here. Without a request or a limit, there is none.
  resources: {} # The GPUs are added to these. Name any other device here, such as rdma/hca.
  securityContext: {}
  labels: {}
  annotations: {}
  initContainers: []
  schedulerName: ""
  topologySpreadConstraints: [] # One with no labelSelector spreads the replicas.
  hostNetwork: false
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  runtimeClassName: ""

# For all pods. Without `create`, `name` is an account of your own.
serviceAccount:
  create: false
  name: ""
  annotations: {}

# More Kubernetes objects to install with the release, as they are written.
extraObjects: []

# These go to the coordinator and the workers, in Kubernetes' own form.
env: []
volumes: []
volumeMounts: []
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}

# HTTP on port 8000 and gRPC on port 50051.
service:
  type: ClusterIP
  annotations: {}

# Lets only this release's workers reach the coordinator's worker port, and each other.
networkPolicy:
  enabled: true

# Routes /v1 to the HTTP port. `annotations` go over the chart's, which allow long replies and large bodies.
ingress:
  enabled: false
  host: ""
  className: ""
  tlsSecret: ""
  annotations: {}

# Needs the Prometheus Operator.
serviceMonitor:
  enabled: false
  labels: {} # Whatever your Prometheus selects ServiceMonitors by.

# Needs KEDA, and serviceMonitor.enabled.
autoscaling:
  enabled: false
  maxReplicas: 4
  requestsPerReplica: 64 # Queued and running together.
  prometheusUrl: ""
