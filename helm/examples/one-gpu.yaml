# One GPU of 24 GB or more.
model: Qwen/Qwen3-8B
cache:
  size: 50Gi
worker:
  resources:
    requests: {cpu: 4, memory: 16Gi} # More memory gives a larger host KV cache.
