"""A flag for every field of Settings, in vLLM's spelling where it has one."""

import inspect
from collections.abc import Callable, Collection
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from shardline.cli.values import (
    parse_choice,
    parse_generation_config,
    parse_generation_overrides,
    parse_object,
    parse_origins,
)
from shardline.cli.values import parse_token_count as parse_token_count
from shardline.config.settings import (
    COORDINATOR_ONLY,
    Device,
    Dtype,
    ExpertPlacement,
    KernelChoice,
    KVCacheDtype,
    LoadFormat,
    LogFormat,
    Quantization,
    SchedulingPolicy,
    Settings,
)
from shardline.config.syntax_names import REASONING_PARSERS, TOOL_PARSERS, reasoning_syntax_name, tool_syntax_name
from shardline.system.keys import keys_from_environment

_DTYPE_ALIASES = {"half": "float16", "float": "float32"}
_POLICY_ALIASES = {"fcfs": "fair"}  # vLLM's default. With one key, it is the same.


def _option(text: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=text, metavar=metavar)


# `shardline worker` has these too.
JoinToken = Annotated[
    str, typer.Option(help="The secret that lets a worker join. Needed off loopback.", envvar="SHARDLINE_JOIN_TOKEN")
]
MtlsCertfile = Annotated[str | None, _option("This side's certificate, for mutual TLS on the worker port.")]
MtlsKeyfile = Annotated[str | None, _option("The private key of --mtls-certfile.")]
MtlsCaCerts = Annotated[str | None, _option("The authority that signed the other side's certificate.")]
LogFormatFlag = Annotated[str, _option("text, or json for one object a line.")]


def _read_flags(
    model: Annotated[str, typer.Argument(help="A Hugging Face Hub name, or a folder with config.json.")],
    revision: Annotated[str | None, _option("The Hub branch, tag or commit.")] = None,
    hf_overrides: Annotated[str | None, _option("A JSON object to merge into config.json.", metavar="JSON")] = None,
    load_format: Annotated[str, _option("auto, safetensors, or dummy for random weights.")] = Settings.load_format,
    dtype: Annotated[str, _option("auto, bfloat16, float16 (half) or float32 (float).")] = Settings.dtype,
    quantization: Annotated[
        str | None, _option("fp8 quantises a 16-bit checkpoint while loading.", "--quantization", "-q")
    ] = None,
    kv_cache_dtype: Annotated[str, _option("auto for --dtype, or fp8 (fp8_e4m3).")] = Settings.kv_cache_dtype,
    skip_tokenizer_init: Annotated[
        bool, _option("Load no tokenizer: token ids in and out.", "--skip-tokenizer-init")
    ] = False,
    chat_template: Annotated[str | None, _option("A Jinja file or string, in place of the model's template.")] = None,
    default_chat_template_kwargs: Annotated[
        str | None, _option("Template variables, for requests that do not set them.", metavar="JSON")
    ] = None,
    generation_config: Annotated[
        str, _option("Whose sampling defaults: auto for the model's, vllm for neutral ones, or a folder's.")
    ] = Settings.generation_config,
    override_generation_config: Annotated[
        str | None, _option("Sampling defaults over those, and max_new_tokens to cap replies.", metavar="JSON")
    ] = None,
    seed: Annotated[int | None, _option("Fixes the sequence of seeds for requests that bring none.")] = None,
    tool_call_parser: Annotated[
        str | None, _option(f"The syntax of tool calls, if not the model's own: {', '.join(TOOL_PARSERS)}.")
    ] = None,
    reasoning_parser: Annotated[
        str | None, _option(f"The syntax of reasoning, if not the model's own: {', '.join(REASONING_PARSERS)}.")
    ] = None,
    exclude_tools_when_tool_choice_none: Annotated[
        bool, _option("Leave the tools out of such a request's prompt.", "--exclude-tools-when-tool-choice-none")
    ] = False,
    served_model_name: Annotated[
        list[str] | None, _option("The model's name in the APIs, and then its aliases.")
    ] = None,
    host: Annotated[str, _option("The address to listen on; 0.0.0.0 for all.")] = Settings.host,
    port: Annotated[int, _option("The HTTP port; 0 picks a free one.")] = Settings.port,
    grpc_port: Annotated[int, _option("The gRPC port; 0 picks a free one.")] = Settings.grpc_port,
    api_key: Annotated[
        list[str] | None,
        _option("The keys that clients may send. Else SHARDLINE_API_KEY or VLLM_API_KEY."),
    ] = None,
    allowed_origins: Annotated[
        list[str] | None, _option("The web origins whose pages may call the API, or * for all.")
    ] = None,
    ssl_certfile: Annotated[str | None, _option("A PEM certificate chain: both public ports then use TLS.")] = None,
    ssl_keyfile: Annotated[str | None, _option("Its private key, if that is in a file of its own.")] = None,
    tensor_parallel_size: Annotated[
        int, _option("How many workers share the model.", "--tensor-parallel-size", "-tp")
    ] = Settings.tensor_parallel_size,
    data_parallel_size: Annotated[
        int, _option("How many copies of the model to run.", "--data-parallel-size", "-dp")
    ] = Settings.data_parallel_size,
    enable_expert_parallel: Annotated[
        bool, _option("Give each worker whole experts, not a slice of every one.", "--enable-expert-parallel", "-ep")
    ] = False,
    expert_placement_strategy: Annotated[
        str, _option("How whole experts are dealt out: linear or round_robin.")
    ] = Settings.expert_placement_strategy,
    device: Annotated[str, _option("auto, cuda or cpu.")] = Settings.device,
    kernels: Annotated[str, _option("auto, or reference for plain torch.")] = Settings.kernels,
    enforce_eager: Annotated[bool, _option("Use no CUDA graphs.", "--enforce-eager")] = False,
    disable_custom_all_reduce: Annotated[
        bool, _option("Sum over the workers with NCCL (gloo on CPUs) alone.", "--disable-custom-all-reduce")
    ] = False,
    speculative_config: Annotated[
        str | None, _option("How to draft tokens: its method and num_speculative_tokens.", metavar="JSON")
    ] = None,
    max_model_len: Annotated[
        str | None,
        _option(
            "The most tokens in a request, such as 8192, 32k (32,000) or 32K (32,768). "
            "By default the model's context, fitted to memory.",
            metavar="TOKENS",
        ),
    ] = None,
    max_num_seqs: Annotated[int, _option("The most requests that run at once.")] = Settings.max_num_seqs,
    max_num_batched_tokens: Annotated[
        str | None,
        _option("The most tokens in a step. The default depends on the device.", metavar="TOKENS"),
    ] = None,
    max_queued_requests: Annotated[
        int, _option("The most requests that wait; more are refused.")
    ] = Settings.max_queued_requests,
    scheduling_policy: Annotated[
        str,
        _option(
            "fair: a request's priority counts only within its API key. priority: across keys too.",
            metavar="fair|priority",
        ),
    ] = Settings.scheduling_policy,
    gpu_memory_utilization: Annotated[
        float, _option("The fraction of each GPU's memory to use.")
    ] = Settings.gpu_memory_utilization,
    block_size: Annotated[int, _option("Tokens in a KV block.")] = Settings.block_size,
    num_gpu_blocks_override: Annotated[int | None, _option("KV blocks to allocate, in place of all that fit.")] = None,
    enable_prefix_caching: Annotated[
        bool, _option("Reuse the KV of prompts that start alike.")
    ] = Settings.enable_prefix_caching,
    worker_timeout: Annotated[
        float, _option("Seconds within which a silent or stuck worker is noticed.")
    ] = Settings.worker_timeout,
    max_restarts: Annotated[
        int, _option("How often in a row a gang is formed again before it is given up.")
    ] = Settings.max_restarts,
    recovery_timeout: Annotated[
        float, _option("Seconds that requests wait while no gang serves or loads.")
    ] = Settings.recovery_timeout,
    drain_timeout: Annotated[
        float, _option("Seconds that running requests get to finish after SIGTERM.")
    ] = Settings.drain_timeout,
    log_format: LogFormatFlag = Settings.log_format,
    enable_log_requests: Annotated[bool, _option("Log every request's prompt.", "--enable-log-requests")] = False,
    enable_profiler: Annotated[bool, _option("Let clients ask for a profiler trace.", "--enable-profiler")] = False,
    worker_host: Annotated[str | None, _option("The address at which workers join. By default --host.")] = None,
    worker_port: Annotated[int, _option("The port at which workers join; 0 picks a free one.")] = Settings.worker_port,
    join_token: JoinToken = "",
    mtls_certfile: MtlsCertfile = None,
    mtls_keyfile: MtlsKeyfile = None,
    mtls_ca_certs: MtlsCaCerts = None,
) -> Settings:
    if max_model_len in ("auto", "-1"):
        max_model_len = None
    if tool_call_parser:
        tool_syntax_name(tool_call_parser)
    if reasoning_parser:
        reasoning_syntax_name(reasoning_parser)
    return Settings(
        model=model,
        revision=revision,
        hf_overrides=parse_object("--hf-overrides", hf_overrides, '{"max_position_embeddings": 8192}'),
        load_format=parse_choice("--load-format", load_format, LoadFormat),
        dtype=parse_choice("--dtype", _DTYPE_ALIASES.get(dtype, dtype), Dtype),
        quantization=None if quantization is None else parse_choice("--quantization", quantization, Quantization),
        kv_cache_dtype=parse_choice("--kv-cache-dtype", kv_cache_dtype, KVCacheDtype),
        skip_tokenizer_init=skip_tokenizer_init,
        chat_template=chat_template,
        default_chat_template_kwargs=parse_object(
            "--default-chat-template-kwargs", default_chat_template_kwargs, '{"enable_thinking": false}'
        ),
        generation_config=parse_generation_config(generation_config),
        override_generation_config=parse_generation_overrides(override_generation_config),
        seed=seed,
        tool_call_parser=tool_call_parser or None,
        reasoning_parser=reasoning_parser or None,
        exclude_tools_when_tool_choice_none=exclude_tools_when_tool_choice_none,
        served_model_name=list(served_model_name or []),
        host=host,
        port=port,
        grpc_port=grpc_port,
        api_key=list(api_key or keys_from_environment()),
        allowed_origins=parse_origins(allowed_origins or []),
        ssl_certfile=ssl_certfile,
        ssl_keyfile=ssl_keyfile,
        tensor_parallel_size=tensor_parallel_size,
        data_parallel_size=data_parallel_size,
        enable_expert_parallel=enable_expert_parallel,
        expert_placement_strategy=parse_choice(
            "--expert-placement-strategy", expert_placement_strategy, ExpertPlacement
        ),
        device=parse_choice("--device", device, Device),
        kernels=parse_choice("--kernels", kernels, KernelChoice),
        enforce_eager=enforce_eager,
        disable_custom_all_reduce=disable_custom_all_reduce,
        speculative_config=parse_object("--speculative-config", speculative_config, '{"method": "ngram"}'),
        max_model_len=parse_token_count("--max-model-len", max_model_len),
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=parse_token_count("--max-num-batched-tokens", max_num_batched_tokens),
        max_queued_requests=max_queued_requests,
        scheduling_policy=parse_choice(
            "--scheduling-policy", _POLICY_ALIASES.get(scheduling_policy, scheduling_policy), SchedulingPolicy
        ),
        gpu_memory_utilization=gpu_memory_utilization,
        block_size=block_size,
        num_gpu_blocks_override=num_gpu_blocks_override,
        enable_prefix_caching=enable_prefix_caching,
        worker_timeout=worker_timeout,
        max_restarts=max_restarts,
        recovery_timeout=recovery_timeout,
        drain_timeout=drain_timeout,
        log_format=parse_choice("--log-format", log_format, LogFormat),
        enable_log_requests=enable_log_requests,
        enable_profiler=enable_profiler,
        worker_host=worker_host,
        worker_port=worker_port,
        join_token=join_token.strip(),  # A secret made from a file ends in a newline.
        mtls_certfile=mtls_certfile,
        mtls_keyfile=mtls_keyfile,
        mtls_ca_certs=mtls_ca_certs,
    )


class ServeCommand(TyperCommand):
    """A command that takes serve's flags, or some of them."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.epilog = (
            "--config FILE reads these flags from YAML, and the command line wins. vLLM's spellings work too: "
            "--model NAME, underscores, --no-SWITCH, and --speculative-config.method ngram for a key of a JSON flag."
        )

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        before_the_model = args[: args.index("--")] if "--" in args else args
        if any(word.partition("=")[0] in ("-h", "--help") for word in before_the_model):
            return super().parse_args(ctx, ["--help"])
        from shardline.cli.command_line import plain_flags

        return super().parse_args(ctx, plain_flags(args, self.name, self.params))


def with_settings(without: Collection[str] = COORDINATOR_ONLY) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Makes a command of a function whose first parameter is a Settings. Its other parameters are flags of its own."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        own = list(inspect.signature(function).parameters.values())[1:]
        shared = [flag for flag in inspect.signature(_read_flags).parameters.values() if flag.name not in without]

        def command(**flags: Any) -> Any:
            own_values = {flag.name: flags.pop(flag.name) for flag in own}
            return function(_read_flags(**flags), **own_values)

        listed = [flag.replace(kind=flag.KEYWORD_ONLY) for flag in (*own, *shared)]
        command.__name__, command.__doc__ = function.__name__, function.__doc__
        command.__annotations__ = {flag.name: flag.annotation for flag in listed}
        command.__signature__ = inspect.Signature(listed)  # type: ignore[attr-defined]  # Typer finds the flags there.
        return command

    return decorate


def parse_settings(args: list[str]) -> Settings:
    """What `shardline serve` would make of these arguments."""
    app = typer.Typer(add_completion=False)
    app.command("serve", cls=ServeCommand)(with_settings()(lambda settings: settings))
    return _read_flags(**typer.main.get_command(app).make_context("serve", list(args)).params)
