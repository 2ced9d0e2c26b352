# One gang over two hosts with eight 48 GB GPUs or more each. Each is a pipeline stage, so the pod network
# carries one hidden state a token.
model: Qwen/Qwen3-235B-A22B
args:
  - --enable-expert-parallel
gang:
  hosts: 2
  ranksPerHost: 8
  stages: 2
startupSeconds: 14400
cache:
  size: 600Gi # For each host. A ReadWriteMany cache.existingClaim would hold one download for both.
worker:
  resources:
    requests: {cpu: 32, memory: 128Gi}
