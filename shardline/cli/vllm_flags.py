"""The flags of `vllm serve` that are not settings here. docs/from-vllm.md lists them for users.

In the tables, a name ends in = if the flag takes a value, and in ... if it takes several.
"""

from collections.abc import Iterator
from typing import NamedTuple

from shardline.config.flags import Shape

ALIASES = {
    "-sc": "--speculative-config",
    "--spec-method": "--speculative-config.method",
    "--spec-tokens": "--speculative-config.num_speculative_tokens",
    "--spec-model": "--speculative-config.model",
    "--rope-scaling": "--hf-overrides.rope_scaling",
    "--rope-theta": "--hf-overrides.rope_theta",
    "--task": "--convert",
    "--override-pooler-config": "--pooler-config",
    "--shutdown-timeout": "--drain-timeout",
    "--guided-decoding-backend": "--structured-outputs-config.backend",
    "-O": "--optimization-level",
    "-cc": "--compilation-config",
    "-ac": "--attention-config",
    "-pcp": "--prefill-context-parallel-size",
    "-dpl": "--data-parallel-size-local",
    "-dpa": "--data-parallel-address",
    "-dpp": "--data-parallel-rpc-port",
    "-dpr": "--data-parallel-start-rank",
}
# Set for this process and those that it starts.
VARIABLES = {"--download-dir": "HF_HUB_CACHE", "--hf-token": "HF_TOKEN"}
# They need no note: the command does as they ask.
ALWAYS_ON = {"--enable-auto-tool-choice", "--enable-chunked-prefill", "--enable-prompt-tokens-details"}

_IGNORED = {
    "no code from a checkpoint is run": "trust-remote-code code-revision=",
    "nothing is compiled by torch": (
        "compilation-config= optimization-level= performance-mode= cudagraph-capture-sizes... cuda-graph-sizes... "
        "max-cudagraph-capture-size= max-seq-len-to-capture="
    ),
    "kernels are picked for the device": (
        "attention-backend= attention-config= moe-backend= linear-backend= all2all-backend= kernel-config= "
        "enable-flashinfer-autotune disable-cascade-attn model-impl= enable-dbo enable-eplb eplb-config="
    ),
    "the scheduler has no such setting": (
        "enable-chunked-prefill async-scheduling num-scheduler-steps= stream-interval= "
        "long-prefill-token-threshold= max-num-partial-prefills= max-long-partial-prefills= swap-space= "
        "preemption-mode= prefix-caching-hash-algo= disable-hybrid-kv-cache-manager disable-sliding-window"
    ),
    "Shardline starts its own processes": (
        "distributed-executor-backend= data-parallel-backend= disable-frontend-multiprocessing "
        "master-addr= master-port= data-parallel-address= data-parallel-rpc-port="
    ),
    "each worker reads its own slices of the weights": (
        "safetensors-load-strategy= model-loader-extra-config= max-parallel-loading-workers= ignore-patterns... "
        "use-tqdm-on-load enable-ep-weight-filter"
    ),
    "images need no such setting, and video and audio are refused": (
        "mm-processor-cache-gb= mm-processor-cache-type= mm-encoder-tp-mode= media-io-kwargs= skip-mm-profiling"
    ),
    "logs and metrics have no such setting": (
        "disable-log-requests disable-log-stats uvicorn-log-level= disable-uvicorn-access-log log-level= max-log-len= "
        "disable-access-log-for-endpoints= enable-log-outputs enable-mfu-metrics kv-cache-metrics "
        "collect-detailed-traces... enable-server-load-tracking"
    ),
    "the API has no such setting": (
        "enable-auto-tool-choice enable-reasoning enable-prompt-tokens-details enable-request-id-headers "
        "disable-fastapi-docs allow-credentials"
    ),
    "adapters have the model's dtype, and are split as its weights are": "lora-dtype= fully-sharded-loras",
}

# After the =, the values that ask for nothing.
_REFUSED = {
    "Send prompts as text or token ids.": "enable-prompt-embeds",
    "Use --tensor-parallel-size for all the GPUs of one copy: it need not divide the heads, and may span hosts.": (
        "prefill-context-parallel-size=1"
    ),
    "To span hosts, run `shardline coordinator` on one and `shardline worker` on each.": (
        "nnodes=1 node-rank=0 headless data-parallel-size-local= data-parallel-rank= data-parallel-start-rank=0 "
        "data-parallel-hybrid-lb data-parallel-external-lb"
    ),
    "KV goes only to the workers' own host memory, which --kv-offloading-size sizes.": (
        "kv-offloading-backend=native kv-transfer-config="
    ),
    "Workers keep their GPUs for as long as they run. Leave it out.": "enable-sleep-mode",
    "Size the KV cache with --gpu-memory-utilization or --num-gpu-blocks-override.": "kv-cache-memory-bytes=",
    "An FP8 KV cache takes no measured scales. Leave it out.": "calculate-kv-scales",
    "Put the tokenizer and config.json in the model's folder, in the Hugging Face format.": (
        "tokenizer= tokenizer-revision= hf-config-path= config-format=auto,hf tokenizer-mode=auto,hf,slow,deepseek_v32"
    ),
    "No plug-in is loaded. Leave it out.": (
        "tool-parser-plugin= reasoning-parser-plugin= logits-processors... logits-processor-pattern= middleware... "
        "worker-cls=auto worker-extension-cls= scheduler-cls= tool-server="
    ),
    "Templates are the server's, and get each message's content as a string. Leave it out.": (
        "chat-template-content-format=auto,string trust-request-chat-template"
    ),
    "Logprobs are those of the raw logits, for at most 20 tokens a position. Leave it out.": (
        "logprobs-mode=raw_logprobs max-logprobs=" + ",".join(map(str, range(21)))
    ),
    "Replies have one shape, which only a request can change. Leave it out.": (
        "response-role=assistant return-tokens-as-token-ids enable-force-include-usage"
    ),
    "Of its keys, only backend and reasoning_parser may be given.": "structured-outputs-config=",
    "Put a proxy in front of the server for that.": (
        'uds= root-path= ssl-ca-certs= ssl-cert-reqs=0 ssl-ciphers= enable-ssl-refresh allowed-methods=["*"] '
        'allowed-headers=["*"]'
    ),
}


class Foreign(NamedTuple):
    shape: Shape
    reason: str
    harmless: tuple[str, ...] | None  # None if every value is.

    def refuses(self, values: list[str]) -> bool:
        if self.harmless is None:
            return False
        return not {*values} <= {*self.harmless, *(("false",) if self.shape == "switch" else ("", "None", "{}"))}


def _entries(table: dict[str, str], refused: bool) -> Iterator[tuple[str, Foreign]]:
    for reason, entries in table.items():
        for entry in entries.split():
            name, takes_value, harmless = entry.partition("=")
            shape: Shape = "object" if takes_value else "list" if name.endswith("...") else "switch"
            yield f"--{name.rstrip('.')}", Foreign(shape, reason, tuple(harmless.split(",")) if refused else None)


FOREIGN = dict([*_entries(_IGNORED, refused=False), *_entries(_REFUSED, refused=True)])
