# Eight 48 GB cards with no NVLink, such as the L40S. The gang tries peer access as it starts, and falls back to NCCL.
model: Qwen/Qwen3-235B-A22B-FP8
args:
  - --enable-expert-parallel
  - --max-model-len=32K
gang:
  ranksPerHost: 8
cache:
  size: 300Gi
worker:
  resources:
    requests: {cpu: 32, memory: 128Gi}
