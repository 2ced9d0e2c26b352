"""The settings of one server. The CLI builds them; the coordinator hands them on to its workers."""

import json
import math
import shlex
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from shardline.config.speculation import Speculation, parse_speculation
from shardline.errors import ConfigError

Device = Literal["auto", "cuda", "cpu"]
Dtype = Literal["auto", "bfloat16", "float16", "float32"]
LoadFormat = Literal["auto", "safetensors", "dummy"]
KernelChoice = Literal["auto", "reference"]
Quantization = Literal["fp8"]
KVCacheDtype = Literal["auto", "fp8", "fp8_e4m3"]
ExpertPlacement = Literal["linear", "round_robin"]
SchedulingPolicy = Literal["fair", "priority"]
LogFormat = Literal["text", "json"]

BLOCK_SIZES = (8, 16, 32, 64, 128, 256)
MAX_NUM_SEQS = 4096  # Attention kernels search a step's requests in one tile.
WORKER_PORT = 50052
COORDINATOR_ONLY = ("worker_host", "worker_port", "join_token", "mtls_certfile", "mtls_keyfile", "mtls_ca_certs")

# All that a worker is told. Secrets stay out, and a coordinator may change the rest without a reload.
_FOR_WORKERS = (
    "hf_overrides",
    "load_format",
    "tensor_parallel_size",
    "enable_expert_parallel",
    "expert_placement_strategy",
    "device",
    "dtype",
    "quantization",
    "kv_cache_dtype",
    "kernels",
    "enforce_eager",
    "disable_custom_all_reduce",
    "speculative_config",
    "max_model_len",
    "max_num_seqs",
    "max_num_batched_tokens",
    "gpu_memory_utilization",
    "block_size",
    "num_gpu_blocks_override",
)


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


@dataclass(frozen=True)
class Settings:
    """Each field is the flag of the same name."""

    model: str
    revision: str | None = None
    hf_overrides: dict[str, Any] = field(default_factory=dict)
    load_format: LoadFormat = "auto"
    served_model_name: list[str] = field(default_factory=list)
    skip_tokenizer_init: bool = False
    chat_template: str | None = None
    default_chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    generation_config: str = "auto"  # Or "vllm" for neutral defaults, or a folder.
    override_generation_config: dict[str, Any] = field(default_factory=dict)
    seed: int | None = None
    tool_call_parser: str | None = None  # None picks it from the model and its template, as for the next.
    reasoning_parser: str | None = None
    exclude_tools_when_tool_choice_none: bool = False
    host: str = "127.0.0.1"
    port: int = 8000
    grpc_port: int = 50051
    api_key: list[str] = field(default_factory=list, repr=False)
    allowed_origins: list[str] = field(default_factory=list)
    ssl_certfile: str | None = None
    ssl_keyfile: str | None = None
    tensor_parallel_size: int = 1
    data_parallel_size: int = 1
    enable_expert_parallel: bool = False
    expert_placement_strategy: ExpertPlacement = "linear"
    device: Device = "auto"
    dtype: Dtype = "auto"
    quantization: Quantization | None = None
    kv_cache_dtype: KVCacheDtype = "auto"
    kernels: KernelChoice = "auto"
    enforce_eager: bool = False
    disable_custom_all_reduce: bool = False
    speculative_config: dict[str, Any] = field(default_factory=dict)
    max_model_len: int | None = None
    max_num_seqs: int = 256
    max_num_batched_tokens: int | None = None  # None leaves it to the workers, who know the device.
    max_queued_requests: int = 1024
    scheduling_policy: SchedulingPolicy = "fair"
    gpu_memory_utilization: float = 0.92
    block_size: int = 64
    num_gpu_blocks_override: int | None = None
    enable_prefix_caching: bool = True
    worker_timeout: float = 10
    max_restarts: int = 5
    recovery_timeout: float = 600
    drain_timeout: float = 30
    log_format: LogFormat = "text"
    enable_log_requests: bool = False
    enable_profiler: bool = False
    # Only `shardline coordinator` has these.
    worker_host: str | None = None
    worker_port: int = WORKER_PORT
    join_token: str = field(default="", repr=False)
    mtls_certfile: str | None = None
    mtls_keyfile: str | None = None
    mtls_ca_certs: str | None = None

    def __post_init__(self) -> None:
        for name, least, most in (
            ("port", 0, 65535),
            ("grpc_port", 0, 65535),
            ("worker_port", 0, 65535),
            ("tensor_parallel_size", 1, None),
            ("data_parallel_size", 1, None),
            ("worker_timeout", 3, None),
            ("max_restarts", 0, None),
            ("recovery_timeout", 1, None),
            ("drain_timeout", 0, None),
            ("max_model_len", 2, None),
            ("max_num_seqs", 1, MAX_NUM_SEQS),
            ("max_num_batched_tokens", 1, None),
            ("max_queued_requests", 1, None),
            ("num_gpu_blocks_override", 1, None),
        ):
            value = getattr(self, name)
            if value is not None and not least <= value <= (math.inf if most is None else most):
                bound = f"at least {least}" if most is None else f"from {least} to {most}"
                raise ConfigError(f"{flag_of(name)} is {value}; it must be {bound}.")
        if not 0 < self.gpu_memory_utilization <= 1:
            raise ConfigError(
                f"--gpu-memory-utilization is {self.gpu_memory_utilization}; "
                "it must be a fraction above 0 and at most 1, such as 0.9."
            )
        if self.block_size not in BLOCK_SIZES:
            raise ConfigError(f"--block-size is {self.block_size}; it must be one of {BLOCK_SIZES}.")
        if (speculation := self.speculation) and (self.max_num_batched_tokens or math.inf) < speculation.width:
            raise ConfigError(
                f"--max-num-batched-tokens is {self.max_num_batched_tokens}, too few for a token and its drafts; "
                f"it must be at least {speculation.width}."
            )
        if self.data_parallel_size > 1 and self.enable_expert_parallel:
            one_gang = f"--tensor-parallel-size {self.tensor_parallel_size * self.data_parallel_size}"
            raise ConfigError(
                "In vLLM, --data-parallel-size with --enable-expert-parallel spreads one copy of the experts over all "
                "GPUs. Here every replica holds a whole model, so the pair is refused. "
                f"Drop --data-parallel-size, pass {one_gang}, and keep the rest of your command, as in: "
                f"shardline serve {shlex.quote(self.model)} {one_gang} --enable-expert-parallel"
            )

    @property
    def speculation(self) -> Speculation | None:
        return parse_speculation(self.speculative_config, dummy_weights=self.load_format == "dummy")

    def for_workers(self) -> str:
        return json.dumps({name: getattr(self, name) for name in _FOR_WORKERS}, sort_keys=True)

    @classmethod
    def from_coordinator(cls, model: str, text: str) -> Self:
        return cls(model, **json.loads(text))
