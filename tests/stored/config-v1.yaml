# Every form that the first release documents. config-v1.json has the settings that it read from this file.
version: 1
model: Qwen/Qwen3-8B
revision: 0123
max-model-len: 32K
max_num_batched_tokens: 2k
tensor-parallel: 2
enable-expert-parallel: true
enable-prefix-caching: false
enforce_eager: yes
no-enable-log-requests: false
served-model-name: [qwen, 1.10]
api-key:
  - first-key
  - second-key
join-token: a-token
hf-token: hf_example
download-dir: /models
allowed-origins: '["https://Chat.example.com"]'
dtype: half
load-format: runai_streamer
quantization:
seed: 7
gpu-memory-utilization: 0.8
shutdown-timeout: 5
speculative-config:
  method: ngram
spec-tokens: 3
hf-overrides: {max_position_embeddings: 65536}
hf-overrides.rope_scaling.factor: 4
hf-overrides.architectures+: A,B
rope-theta: 1e6
default-chat-template-kwargs.enable_thinking: false
override-generation-config: '{"top_k": 5}'
structured-outputs-config: {backend: xgrammar, reasoning_parser: qwen3}
tool-call-parser: hermes
enable-auto-tool-choice: true
trust-remote-code: true
pipeline-parallel-size: 1
chat-template: |
  {{ messages[0].content }}
