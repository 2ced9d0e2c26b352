"""The settings of one server. The CLI builds them; the coordinator hands them on to its workers."""

import json
import math
import os
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple, Self

from shardline.config import lora, values
from shardline.config.flags import Flag, flags_of
from shardline.config.images import parse_image_limit, read_limits
from shardline.config.kv_events import KV_EVENTS_EXAMPLE, KvEvents, parse_kv_events
from shardline.config.pooling import POOLER_EXAMPLE, TASK_NAMES, Conversion, PoolingFlags, RunnerName, parse_pooling
from shardline.config.speculation import Speculation, parse_speculation
from shardline.config.syntax_names import REASONING_PARSERS, TOOL_PARSERS, check_name
from shardline.config.values import MAX_STAGES, WORKER_PORT
from shardline.errors import ConfigError
from shardline.system.keys import keys_from_environment

BLOCK_SIZES = (8, 16, 32, 64, 128, 256)
MAX_NUM_SEQS = 4096  # Attention kernels search a step's requests in one tile.

Device = Literal["auto", "cuda", "cpu"]
# vLLM's. Where it has several for one format, they choose among its kernels.
QuantizationName = Literal[
    "fp8",
    "awq",
    "awq_marlin",
    "auto_awq",
    "gptq",
    "gptq_marlin",
    "auto_gptq",
    "moe_wna16",
    "auto-round",
    "inc",
    "compressed-tensors",
    "modelopt",
    "modelopt_fp4",
    "modelopt_mixed",
    "mxfp4",
    "gpt_oss_mxfp4",
]
ExpertPlacement = Literal["linear", "round_robin"]

_common = partial(Flag, group="Common")
_model = partial(Flag, group="Model")
_chat = partial(Flag, group="Chat and sampling")
_images = partial(Flag, group="Images")
_lora = partial(Flag, group="LoRA")
_network = partial(Flag, group="Network")
_compute = partial(Flag, group="Parallelism and kernels", workers=True)
_scheduling = partial(Flag, group="Scheduling and the KV cache")
_operations = partial(Flag, group="Recovery and logs")
_joining = partial(Flag, group="The worker port")
_PORT: dict[str, Any] = {"least": 0, "most": 65535}
_TOKENS: dict[str, Any] = {"metavar": "TOKENS", "parse": values.parse_token_count, "workers": True}

# `shardline worker` has these too.
JoinToken = Annotated[
    str,
    _joining(
        "The secret that lets a worker join. Needed off loopback. Else SHARDLINE_JOIN_TOKEN.",
        parse=lambda _, text: text.strip(),  # A secret made from a file ends in a newline.
        fallback=lambda: os.environ.get("SHARDLINE_JOIN_TOKEN", "").strip(),
    ),
]
MtlsCertfile = Annotated[str | None, _joining("This side's certificate, for mutual TLS on the worker port.")]
MtlsKeyfile = Annotated[str | None, _joining("The private key of --mtls-certfile.")]
MtlsCaCerts = Annotated[str | None, _joining("The authority that signed the other side's certificate.")]
LogFormat = Annotated[Literal["text", "json"], _operations("json writes one object a line.")]


class QueueLimit(NamedTuple):
    size: int
    unit: Literal["requests", "inputs"]  # It ends the name of the flag.


@dataclass(frozen=True)
class Settings:
    """Each field declares the flag of the same name, in vLLM's spelling where it has one. --help keeps their order."""

    model: Annotated[str, Flag("A Hugging Face Hub name, or a folder with config.json.", positional=True)]

    host: Annotated[str, _common("The address to listen on; 0.0.0.0 for all.")] = "127.0.0.1"
    port: Annotated[int, _common("The HTTP port; 0 picks a free one.", **_PORT)] = 8000
    api_key: Annotated[
        list[str],
        _common(
            "The keys that clients may send. Else SHARDLINE_API_KEY or VLLM_API_KEY.", fallback=keys_from_environment
        ),
    ] = field(default_factory=list, repr=False)
    api_key_file: Annotated[
        str | None, _common("A YAML file of named keys, with weights and limits. It reloads.", metavar="PATH")
    ] = None
    served_model_name: Annotated[list[str], _common("The model's name in the APIs, then its aliases.")] = field(
        default_factory=list
    )
    tensor_parallel_size: Annotated[
        int, _common("How many workers share each layer.", "-tp", least=1, workers=True)
    ] = 1
    pipeline_parallel_size: Annotated[
        int, _common("How many stages of that size share the layers.", "-pp", least=1, most=MAX_STAGES, workers=True)
    ] = 1
    data_parallel_size: Annotated[int, _common("How many copies of the model to run.", "-dp", least=1)] = 1
    max_model_len: Annotated[
        int | None,
        _common(
            "The most tokens in a request, such as 8192, 32k (32,000) or 32K (32,768). "
            "By default the model's context, fitted to memory.",
            least=2,
            aliases={"auto": None, "-1": None},
            **_TOKENS,
        ),
    ] = None
    gpu_memory_utilization: Annotated[float, _common("The fraction of each GPU's memory to use.", workers=True)] = 0.92
    quantization: Annotated[
        QuantizationName | None,
        _common(
            "fp8 quantises a 16-bit checkpoint while loading. Any other name must match the checkpoint.",
            "-q",
            metavar="NAME",
            workers=True,
        ),
    ] = None

    revision: Annotated[str | None, _model("The Hub branch, tag or commit.")] = None
    hf_overrides: Annotated[
        dict[str, Any],
        _model("Merged into config.json.", parse=values.object_like('{"max_position_embeddings": 8192}'), workers=True),
    ] = field(default_factory=dict)
    load_format: Annotated[
        Literal["auto", "safetensors", "dummy"], _model("dummy makes random weights.", workers=True)
    ] = "auto"
    dtype: Annotated[
        Literal["auto", "bfloat16", "float16", "float32"],
        _model("half is float16, and float is float32.", aliases={"half": "float16", "float": "float32"}, workers=True),
    ] = "auto"
    runner: Annotated[
        RunnerName, _model("pooling embeds or scores. By default, as the model's files say.", workers=True)
    ] = "auto"
    convert: Annotated[
        Conversion, _model("A pooling model's task: classify gives scores.", aliases=TASK_NAMES, workers=True)
    ] = "auto"
    pooler_config: Annotated[
        dict[str, Any],
        _model("pooling_type, use_activation, max_seq_length.", parse=values.object_like(POOLER_EXAMPLE), workers=True),
    ] = field(default_factory=dict)
    skip_tokenizer_init: Annotated[bool, _model("Load no tokenizer: token ids in and out.", workers=True)] = False
    speculative_config: Annotated[
        dict[str, Any],
        _model(
            "How to draft: method, num_speculative_tokens, and any draft model.",
            parse=values.object_like('{"method": "ngram"}'),
            workers=True,
        ),
    ] = field(default_factory=dict)

    chat_template: Annotated[str | None, _chat("A Jinja file or string, in place of the model's template.")] = None
    default_chat_template_kwargs: Annotated[
        dict[str, Any],
        _chat(
            "Template variables that a request may override.", parse=values.object_like('{"enable_thinking": false}')
        ),
    ] = field(default_factory=dict)
    generation_config: Annotated[
        str,
        _chat(
            "Sampling defaults: auto (the model's), vllm (neutral) or a folder.", parse=values.parse_generation_config
        ),
    ] = "auto"
    override_generation_config: Annotated[
        dict[str, Any],
        _chat("Sampling defaults over those. max_new_tokens caps replies.", parse=values.parse_generation_overrides),
    ] = field(default_factory=dict)
    seed: Annotated[int | None, _chat("Fixes the sequence of seeds for requests that bring none.")] = None
    tool_call_parser: Annotated[
        str | None,
        _chat(
            f"The syntax of tool calls, if not the model's own: {', '.join(TOOL_PARSERS)}.",
            aliases={"": None},
            parse=partial(check_name, TOOL_PARSERS),
        ),
    ] = None
    reasoning_parser: Annotated[
        str | None,
        _chat(
            f"The syntax of reasoning, if not the model's own: {', '.join(REASONING_PARSERS)}.",
            aliases={"": None},
            parse=partial(check_name, REASONING_PARSERS),
        ),
    ] = None
    exclude_tools_when_tool_choice_none: Annotated[bool, _chat("Leave the tools out of such a prompt.")] = False

    language_model_only: Annotated[bool, _images("Load no vision tower, and refuse images.", workers=True)] = False
    limit_mm_per_prompt: Annotated[
        dict[str, Any], _images("The most images in a request.", parse=read_limits, workers=True)
    ] = field(default_factory=dict)
    mm_processor_kwargs: Annotated[
        dict[str, Any],
        _images("How images are resized.", parse=values.object_like('{"max_pixels": 2073600}'), workers=True),
    ] = field(default_factory=dict)
    allowed_media_domains: Annotated[
        list[str], _images("The hosts from which images may be fetched. By default none.", metavar="HOST")
    ] = field(default_factory=list)
    allowed_local_media_path: Annotated[
        str | None, _images("The folder from which file: URLs may be read.", metavar="PATH", parse=values.parse_folder)
    ] = None

    lora_modules: Annotated[
        list[str],
        _lora("PEFT adapters to serve: folders or Hub names.", metavar="NAME=PATH", parse=lora.parse_lora_modules),
    ] = field(default_factory=list)
    enable_lora: Annotated[bool, _lora("Serve adapters. --lora-modules implies it.")] = False
    allow_runtime_lora_updating: Annotated[
        bool,
        _lora(
            "Let operators load and unload adapters. Else VLLM_ALLOW_RUNTIME_LORA_UPDATING.",
            fallback=lora.updating_from_environment,
        ),
    ] = False
    max_loras: Annotated[
        int | None,
        _lora("The most adapters in a step. By default all, up to 8.", least=1, most=lora.MAX_LORAS, workers=True),
    ] = None
    max_cpu_loras: Annotated[
        int | None, _lora("The most in host memory, those included. By default all, up to 32.", least=1, workers=True)
    ] = None
    max_lora_rank: Annotated[
        int | None,
        _lora("By default the adapters' highest, and at least 16.", least=1, most=lora.MAX_LORA_RANK, workers=True),
    ] = None
    lora_target_modules: Annotated[
        list[str], _lora("The modules that adapters may change. By default those that they do.", workers=True)
    ] = field(default_factory=list)

    grpc_port: Annotated[int, _network("The gRPC port; 0 picks a free one.", **_PORT)] = 50051
    allowed_origins: Annotated[
        list[str], _network("The web origins whose pages may call the API, or * for all.", parse=values.parse_origins)
    ] = field(default_factory=list)
    ssl_certfile: Annotated[str | None, _network("A PEM certificate chain: both public ports then use TLS.")] = None
    ssl_keyfile: Annotated[str | None, _network("Its private key, if that is in a file of its own.")] = None
    api_server_count: Annotated[
        int | None,
        _network("How many processes serve the APIs. By default one a replica, up to 4.", "-asc", least=1, most=64),
    ] = None

    enable_expert_parallel: Annotated[bool, _compute("Give each worker whole experts, not slices.", "-ep")] = False
    expert_placement_strategy: Annotated[ExpertPlacement, _compute("How whole experts are dealt out.")] = "linear"
    decode_context_parallel_size: Annotated[
        int | None,
        _compute("How many workers split an MLA cache; auto for all that can.", "-dcp", least=0, aliases={"auto": 0}),
    ] = None
    cpu_offload_gb: Annotated[
        float | None,
        _compute("GiB of each worker's experts to keep off its GPU. By default, what does not fit.", least=0, most=1e6),
    ] = None
    device: Annotated[Device, _compute("auto takes the GPUs, if there are any.")] = "auto"
    kernels: Annotated[Literal["auto", "reference"], _compute("reference is plain torch.")] = "auto"
    enforce_eager: Annotated[bool, _compute("Use no CUDA graphs.")] = False
    disable_custom_all_reduce: Annotated[bool, _compute("All-reduce with NCCL (gloo on CPUs) alone.")] = False

    max_num_seqs: Annotated[
        int, _scheduling("The most requests that run at once.", least=1, most=MAX_NUM_SEQS, workers=True)
    ] = 256
    max_num_batched_tokens: Annotated[
        int | None, _scheduling("The most tokens in a step. The default depends on the device.", least=1, **_TOKENS)
    ] = None
    max_queued_requests: Annotated[int, _scheduling("The most requests that wait; more are refused.", least=1)] = 1024
    max_queued_inputs: Annotated[
        int, _scheduling("The most inputs that wait for a pooling model; more are refused.", least=1)
    ] = 32_768
    scheduling_policy: Annotated[
        Literal["fair", "priority"],
        # fcfs is vLLM's default. With one key, it is the same.
        _scheduling("Priority counts within an API key (fair), or across keys too.", aliases={"fcfs": "fair"}),
    ] = "fair"
    kv_cache_dtype: Annotated[Literal["auto", "fp8", "fp8_e4m3"], _scheduling("auto is --dtype.", workers=True)] = (
        "auto"
    )
    block_size: Annotated[int, _scheduling("Tokens in a KV block.", workers=True)] = 64
    num_gpu_blocks_override: Annotated[
        int | None, _scheduling("KV blocks to allocate, in place of all that fit.", least=1, workers=True)
    ] = None
    enable_prefix_caching: Annotated[bool, _scheduling("Reuse the KV of prompts that start alike.")] = True
    kv_offloading_size: Annotated[
        float | None,
        _scheduling(
            "GiB of host memory for a replica's evicted KV, over all its workers; 0 for none. "
            "By default on GPUs, up to half of what the host can spare.",
            metavar="GIB",
            least=0,
            most=2**20,
            workers=True,
        ),
    ] = None
    kv_events_config: Annotated[
        dict[str, Any],
        _scheduling("Tell a gateway which prefixes are cached.", parse=values.object_like(KV_EVENTS_EXAMPLE)),
    ] = field(default_factory=dict)

    worker_timeout: Annotated[float, _operations("Seconds to notice a silent or stuck worker.", least=3)] = 10
    max_restarts: Annotated[int, _operations("Restarts in a row before a gang is given up.", least=0)] = 5
    recovery_timeout: Annotated[
        float, _operations("Seconds that requests wait while no gang serves or loads.", least=1)
    ] = 600
    drain_timeout: Annotated[float, _operations("Seconds for running requests to finish after SIGTERM.", least=0)] = 30
    drain_delay: Annotated[
        float, _operations("Seconds after SIGTERM in which /ready fails but requests are taken.", least=0, most=3600)
    ] = 0
    log_format: LogFormat = "text"
    enable_log_requests: Annotated[bool, _operations("Log every request's prompt.")] = False
    enable_profiler: Annotated[bool, _operations("Let operators ask for a profiler trace.")] = False
    public_metrics: Annotated[bool, _operations("Serve /metrics without a key, less the tenants' series.")] = False
    otlp_traces_endpoint: Annotated[
        str | None,
        _operations("An OpenTelemetry collector, such as grpc://localhost:4317.", metavar="URL", aliases={"": None}),
    ] = None

    worker_host: Annotated[str | None, _joining("The address at which workers join. By default --host.")] = None
    worker_port: Annotated[int, _joining("The port at which workers join; 0 picks a free one.", **_PORT)] = WORKER_PORT
    join_token: JoinToken = field(default="", repr=False)
    mtls_certfile: MtlsCertfile = None
    mtls_keyfile: MtlsKeyfile = None
    mtls_ca_certs: MtlsCaCerts = None
    peers: Annotated[
        list[str],
        _joining(
            "Other coordinators' worker ports, to ask for stored responses. A name stands for all of its addresses.",
            metavar="HOST:PORT",
            parse=values.parse_addresses,
        ),
    ] = field(default_factory=list)
    mtls_server_name: Annotated[str | None, _joining("The name in the peers' certificates. By default HOST.")] = None

    def __post_init__(self) -> None:
        for name, flag in flags_of(Settings).items():
            flag.check(getattr(self, name))
        if not 0 < self.gpu_memory_utilization <= 1:
            raise ConfigError(
                f"--gpu-memory-utilization is {self.gpu_memory_utilization}; "
                "it must be a fraction above 0 and at most 1, such as 0.9."
            )
        if self.kv_events and not self.enable_prefix_caching:
            raise ConfigError("--kv-events-config reports on the prefix cache. Leave out --no-enable-prefix-caching.")
        parse_image_limit(self.limit_mm_per_prompt)
        lora.adapter_sources(self.lora_modules, self.model_names)
        if (self.max_cpu_loras or math.inf) < (self.max_loras or 0):
            raise ConfigError(f"--max-cpu-loras is {self.max_cpu_loras}; it must be at least --max-loras.")
        if self.kv_offloading_size and not self.enable_prefix_caching:
            raise ConfigError("--kv-offloading-size extends the prefix cache. Leave out --no-enable-prefix-caching.")
        if self.block_size not in BLOCK_SIZES:
            raise ConfigError(f"--block-size is {self.block_size}; it must be one of {BLOCK_SIZES}.")
        if (speculation := self.speculation) and (self.max_num_batched_tokens or math.inf) < speculation.width:
            raise ConfigError(
                f"--max-num-batched-tokens is {self.max_num_batched_tokens}, too few for a token and its drafts; "
                f"it must be at least {speculation.width}."
            )
        if self.data_parallel_size > 1 and self.enable_expert_parallel:
            # In vLLM, the pair spreads one copy of the experts over all GPUs, and no two cache the same tokens.
            object.__setattr__(self, "tensor_parallel_size", self.tensor_parallel_size * self.data_parallel_size)
            object.__setattr__(self, "data_parallel_size", 1)
            if self.decode_context_parallel_size is None:
                object.__setattr__(self, "decode_context_parallel_size", 0)

    @property
    def gang_size(self) -> int:
        """The ranks of one copy of the model."""
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def total_ranks(self) -> int:
        return self.gang_size * self.data_parallel_size

    @property
    def gang_flags(self) -> str:
        stages = self.pipeline_parallel_size
        return f"-tp {self.tensor_parallel_size}" + f" -pp {stages}" * (stages > 1)

    @property
    def speculation(self) -> Speculation | None:
        return parse_speculation(self.speculative_config, dummy_weights=self.load_format == "dummy")

    @property
    def pooling(self) -> PoolingFlags:
        return parse_pooling(self.runner, self.convert, self.pooler_config)

    @property
    def image_limit(self) -> int:
        """Images come only in chats, which need a tokenizer."""
        is_text_only = self.language_model_only or self.skip_tokenizer_init
        return 0 if is_text_only else parse_image_limit(self.limit_mm_per_prompt)

    @property
    def model_names(self) -> list[str]:
        """The base model's."""
        return self.served_model_name or [self.model]

    @property
    def adapter_sources(self) -> dict[str, str]:
        return lora.adapter_sources(self.lora_modules, self.model_names)

    @property
    def kv_events(self) -> KvEvents | None:
        return parse_kv_events(self.kv_events_config)

    def queue_limit(self, pools: bool) -> QueueLimit:
        """A pooling model's queue is longer, since one call may have thousands of inputs and each ends in a step."""
        if pools:
            return QueueLimit(self.max_queued_inputs, "inputs")
        return QueueLimit(self.max_queued_requests, "requests")

    def for_workers(self) -> str:
        told = {name: getattr(self, name) for name, flag in flags_of(Settings).items() if flag.workers}
        return json.dumps(told, sort_keys=True)

    @classmethod
    def from_coordinator(cls, model: str, text: str) -> Self:
        return cls(model, **json.loads(text))


COORDINATOR_ONLY = tuple(name for name, flag in flags_of(Settings).items() if flag.group == _joining("").group)
