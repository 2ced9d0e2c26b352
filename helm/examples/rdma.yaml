# One gang over two hosts that sum over InfiniBand or RoCE. Needs an RDMA device plugin, such as that of NVIDIA's Network
# Operator, and a namespace at the `privileged` Pod Security level. The log says whether NCCL has fallen back to TCP.
model: Qwen/Qwen3-235B-A22B
args:
  - --enable-expert-parallel
gang:
  hosts: 2
  ranksPerHost: 8
startupSeconds: 14400
cache:
  size: 600Gi
worker:
  resources:
    requests: {cpu: 32, memory: 128Gi}
    limits: {rdma/rdma_shared_device_a: 1} # Your device plugin's name for the adapters.
  # RoCE needs the adapters' own addresses. InfiniBand does not. No NetworkPolicy shields such a pod.
  hostNetwork: true
  # NCCL pins its buffers, and a pod cannot raise its memlock limit. This capability lifts it, but only for root.
  # If the nodes' container runtime has LimitMEMLOCK=infinity, remove it and podSecurityContext.
  securityContext:
    capabilities: {add: [IPC_LOCK]}
podSecurityContext:
  runAsNonRoot: false
  runAsUser: 0
