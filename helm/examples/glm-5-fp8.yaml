# GLM-5-FP8 on one host with eight H200s.
model: zai-org/GLM-5-FP8
args:
  - --enable-expert-parallel
gang:
  ranksPerHost: 8
startupSeconds: 21600 # The first start downloads about 750 GB.
cache:
  size: 1Ti
worker:
  resources:
    requests: {cpu: 32, memory: 256Gi}
