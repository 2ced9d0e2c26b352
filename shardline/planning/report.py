"""A whole plan, as data and as text."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from shardline.models.context_parallel import most_cache_ranks
from shardline.models.host_cache import HostRoom, count_host_blocks, default_bytes
from shardline.models.stages import describe_stages
from shardline.planning.advice import Remedy, find_remedies, replan, shortfall, suggest_4_bits, suggest_host
from shardline.planning.cards import GIB, GPUS_IN_A_HOST
from shardline.planning.kernels import predict_kernels
from shardline.planning.layouts import LOAD, Candidate, commands, rank_layouts
from shardline.planning.memory import Layout, RankMemory
from shardline.planning.speed import Speed, find_speeds
from shardline.planning.step_time import stage_link
from shardline.system.host_memory import HostBudget

_WORKLOADS = {"chat": "One chat", "prefill": "A prompt of 8,192", "batch64": "64 requests at once"}
_MOST_LAYOUTS = 8


@dataclass(frozen=True)
class Plan:
    """`shardline plan --json` prints this, so its fields are public."""

    version: int
    model: str
    gpu: str
    gpus: int
    tensor_parallel_size: int
    pipeline_parallel_size: int
    data_parallel_size: int
    decode_context_parallel_size: int
    dtype: str
    fp8_weights: bool
    four_bit_weights: bool
    fits: bool
    problem: str | None
    remedies: list[Remedy]
    ranks: list[RankMemory]
    kv_tokens: int  # Of one replica.
    host_kv_tokens: int  # Likewise, in host memory.
    longest_context: int
    kernels: dict[str, str]
    collectives: dict[str, str]
    speeds: list[Speed]
    notes: list[str]
    layouts: list[Candidate]  # Those that fit, the best first.
    commands: list[str]  # That serve the best.


def make_plan(layout: Layout, gpus: int, others: Sequence[Layout] = ()) -> Plan:
    """It details the best of the `others` in place of a `layout` that does not fit without offloading."""
    ranked = rank_layouts(others or [layout] * layout.fits)
    if ranked and (not layout.fits or any(rank.offloaded for rank in layout.ranks)):
        layout = ranked[0][0]
    kernels = predict_kernels(layout)
    settings, fits = layout.settings, layout.fits
    speeds = find_speeds(layout) if fits else []
    return Plan(
        version=1,
        model=settings.model,
        gpu=layout.card.name,
        gpus=gpus,
        tensor_parallel_size=settings.tensor_parallel_size,
        pipeline_parallel_size=settings.pipeline_parallel_size,
        data_parallel_size=settings.data_parallel_size,
        decode_context_parallel_size=layout.cache_ranks,
        dtype=layout.dtype,
        fp8_weights=layout.spec.has_format("fp8"),
        four_bit_weights=layout.spec.has_4_bits,
        fits=fits,
        problem=None if fits else shortfall(layout),
        remedies=[] if fits else find_remedies(layout, gpus),
        ranks=layout.ranks,
        kv_tokens=layout.kv_tokens,
        host_kv_tokens=_host_kv_tokens(layout) if fits else 0,
        longest_context=layout.longest_context,
        kernels=kernels,
        collectives=_collectives(layout, any(not name.startswith("reference") for name in kernels.values())),
        speeds=speeds,
        notes=_notes(layout, gpus, speeds) if fits else [*suggest_4_bits(layout), *suggest_host(layout)],
        layouts=[candidate for _, candidate in ranked],
        commands=commands(ranked[0][0]) if ranked else [],
    )


def format_plan(plan: Plan) -> str:
    formats = " and ".join(["4-bit"] * plan.four_bit_weights + ["FP8"] * plan.fp8_weights)
    weights = f"{plan.dtype} with {formats} weights" if formats else plan.dtype
    flags = f"-tp {plan.tensor_parallel_size}"
    flags += f" -pp {plan.pipeline_parallel_size}" * (plan.pipeline_parallel_size > 1)
    flags += f" -dp {plan.data_parallel_size}" * (plan.data_parallel_size > 1)
    flags += f" -dcp {plan.decode_context_parallel_size}" * (plan.decode_context_parallel_size > 1)
    sections = [[f"{plan.model} on {plan.gpus} x {plan.gpu}, {flags}, {weights}"], _memory_table(plan)]
    if plan.fits:
        each = " in each replica" * (plan.data_parallel_size > 1)
        cache = f"KV cache: {plan.kv_tokens:,} tokens{each}" if plan.kv_tokens else "An encoder has no KV cache"
        sections[-1].append(f"{cache}. Longest context: {plan.longest_context:,}.")
        if plan.host_kv_tokens:
            sections[-1].append(f"Host KV cache: up to {plan.host_kv_tokens:,} tokens more{each}.")
        versions = {name: [op for op in plan.kernels if plan.kernels[op] == name] for name in plan.kernels.values()}
        sections.append(["Kernels", *(f"  {name}: {', '.join(ops)}" for name, ops in versions.items())])
        if plan.collectives:
            sections.append(["Collectives", *(f"  {op}: {choice}" for op, choice in plan.collectives.items())])
        sections += [_speed_table(plan), [f"Note: {note}" for note in plan.notes], *_layout_tables(plan)]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def _host_kv_tokens(layout: Layout) -> int:
    """If the host's memory is unknown, only a size that was asked for counts."""
    rooms = []
    for shard, rank in zip(layout.shards, layout.ranks, strict=True):
        budget = HostBudget(layout.host.ranks, layout.host_bytes)
        budget.taken = rank.pinned
        most = budget.left if layout.host_bytes else sys.maxsize
        rooms.append(HostRoom(0 if layout.spec.encoder else layout.block_bytes(shard), most, default_bytes(budget)))
    blocks = count_host_blocks(layout.settings, layout.spec, rooms, layout.blocks)
    return layout.groups.kv_tokens(blocks, layout.settings.block_size)


def _memory_table(plan: Plan) -> list[str]:
    lines = [f"{'GiB a rank':<12}" + "".join(f"{name:>10}" for name in ("allowed", "weights", "working", "KV cache"))]

    def cells(index: int) -> str:
        rank = plan.ranks[index]
        sizes = (rank.allowance, rank.weights, rank.tables + rank.working, rank.kv_per_token * plan.kv_tokens)
        return "".join(f"{size / GIB:>10.2f}" for size in sizes)

    for row, run in groupby(range(len(plan.ranks)), cells):
        first, *rest = run
        lines.append(f"  {f'{first}-{rest[-1]}' if rest else first:<10}{row}")
    return lines


def _number(value: float | None) -> str:
    return "unknown" if value is None else f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def _speed_table(plan: Plan) -> list[str]:
    several = len(plan.ranks) > 1
    lines = [f"{'Speed of a replica':<24}{'floor':>9}" + f"{'with collectives':>19}" * several + f"{'predicted':>12}"]
    for speed in plan.speeds:
        figures = f"{_number(speed.floor):>9}" + f"{_number(speed.with_collectives):>19}" * several
        lines.append(f"  {_WORKLOADS[speed.workload]:<22}{figures}{_number(speed.predicted):>12} {speed.unit}")
    return lines if plan.speeds else []


def _layout_tables(plan: Plan) -> list[list[str]]:
    def line(first: str, *cells: str) -> str:
        return f"{first:<34}" + "".join(f"{cell:>18}" for cell in cells)

    table = [line("Layouts, as predicted", "chat, ms a token", "8,192 tokens, ms", f"{LOAD} at once, /s", "KV tokens")]
    for each in plan.layouts[:_MOST_LAYOUTS]:
        speeds = map(_number, (each.chat_ms_per_token, each.prefill_ms, each.tokens_per_second))
        table.append(line(f"  {' '.join(each.flags)}{', offloading' * each.offloads}", *speeds, f"{each.kv_tokens:,}"))
    best, (first, *workers) = plan.layouts[0], plan.commands
    speeds_of = f"{_number(best.chat_ms_per_token)} ms a token for one chat, {_number(best.tokens_per_second)} tokens/s"
    heading = "Best" if len(plan.layouts) > 1 else "To serve it"
    serving = [heading + f" ({speeds_of} under load)" * bool(best.chat_ms_per_token) + ":", f"  {first}"]
    if workers and "-dp" in best.flags:
        serving.append("  # A coordinator takes no -dp: each gang that the workers form is a replica.")
    serving += [f"  {each}  # On each host. All need the same SHARDLINE_JOIN_TOKEN." for each in workers]
    return [table * (len(plan.layouts) > 1), serving]


def _collectives(layout: Layout, has_kernels: bool) -> dict[str, str]:
    """Predicts `find_obstacle` in worker/collectives/selection.py, which decides before any trial."""
    ranks, is_amd = layout.settings.tensor_parallel_size, layout.card.vendor == "amd"
    library = "RCCL" if is_amd else "NCCL"
    between_stages = {"send_recv": library} if len(layout.shards) > ranks else {}
    if ranks == 1:
        return between_stages
    obstacles = {
        "--disable-custom-all-reduce": layout.settings.disable_custom_all_reduce,
        "ours has no LayerNorm": bool(layout.spec.encoder),
        "ours needs NVIDIA GPUs": is_amd,
        f"ours serves at most {GPUS_IN_A_HOST} GPUs": ranks > GPUS_IN_A_HOST,
        "the workers span hosts": ranks > layout.card.gpus_in_a_host,
        "ours needs the Triton kernels": not has_kernels,
    }
    obstacle = next((why for why, applies in obstacles.items() if applies), None)
    ours = f"ours up to 256 tokens, if a trial at start-up shows it right and faster; else {library}"
    return {"all_reduce": f"{library} ({obstacle})" if obstacle else ours, "all_gather": library} | between_stages


def _notes(layout: Layout, gpus: int, speeds: list[Speed]) -> list[str]:
    settings, ranks, notes = layout.settings, len(layout.shards), []
    if (offload := max(layout.offloads, key=lambda each: each.saved_bytes)).pools:
        notes.append(offload.describe(layout.card.host_bytes_per_second))
    if settings.max_model_len is None and layout.longest_context < layout.spec.max_context:
        notes.append(f"The KV cache cuts the context short of the model's {layout.spec.max_context:,} tokens.")
    if (most := most_cache_ranks(settings, layout.spec)) > layout.cache_ranks == 1:
        tokens = replan(layout, {"decode_context_parallel_size": most}).kv_tokens
        notes.append(f"Every rank holds the whole MLA cache. Split by -dcp {most}, it holds {tokens:,} tokens.")
    if request := layout.groups.describe_request(settings.block_size):
        notes.append(f"Requests share the KV cache's {layout.kv_tokens:,} tokens. {request}")
    if size := max(map(layout.adapter_bytes, layout.shards)):
        slots = f"{size / GIB:.2f} GiB a rank for --max-loras {settings.max_loras}"
        notes.append(f"The weights include {slots}. The speeds are those of steps without adapters.")
    if settings.pipeline_parallel_size > 1:
        notes.append(describe_stages(layout.spec, layout.shards))
    if (idle := gpus - ranks * settings.data_parallel_size) > 0:
        notes.append(f"{idle} of the GPUs would be idle.")
    if ranks > 1 and speeds:
        links = dict.fromkeys([stage_link(layout), *[layout.card.network] * (ranks > layout.card.gpus_in_a_host)])
        rates = (f"{name} ({hop * 1e6:g} us a hop, {rate / 1e9:g} GB/s)" for name, hop, rate in links)
        notes.append(f"The estimates assume {' and '.join(rates)}. `shardline doctor` measures a machine's own.")
    if settings.api_key:
        notes.append("The command leaves out the API key. Set SHARDLINE_API_KEY for it, or the server needs none.")
    if not layout.card.bytes_per_second:
        notes.append("This card is not in the catalogue, so its speed is unknown.")
    return notes
