# A trial on any cluster: no GPU and no storage class. Build the image for the CPU.
model: HuggingFaceTB/SmolLM2-135M-Instruct
args:
  - --max-model-len=2048
  - --num-gpu-blocks-override=128 # 360 MiB of KV cache. Left alone, it is sized by the node's free memory.
gpuResource: ""
cache:
  size: ""
coordinator:
  resources:
    requests: {cpu: 250m, memory: 512Mi}
worker:
  resources:
    requests: {cpu: 1, memory: 2Gi}
    limits: {cpu: 4, memory: 3Gi}
