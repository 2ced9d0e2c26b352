"""A whole plan, as data and as text."""

import sys
from dataclasses import dataclass
from itertools import groupby

from shardline.models.context_parallel import most_cache_ranks
from shardline.models.host_cache import HostRoom, count_host_blocks, default_bytes
from shardline.planning.advice import Remedy, find_remedies, replan, shortfall, suggest_4_bits, suggest_host
from shardline.planning.cards import GIB, GPUS_IN_A_HOST
from shardline.planning.kernels import predict_kernels
from shardline.planning.memory import Layout, RankMemory
from shardline.planning.speed import Speed, find_as_fast, find_speeds, link_of
from shardline.system.host_memory import HostBudget

_WORKLOADS = {"chat": "One chat", "prefill": "A prompt of 8,192", "batch64": "64 requests at once"}


@dataclass(frozen=True)
class Plan:
    """`shardline plan --json` prints this, so its fields are public."""

    version: int
    model: str
    gpu: str
    gpus: int
    tensor_parallel_size: int
    data_parallel_size: int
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


def make_plan(layout: Layout, gpus: int) -> Plan:
    kernels = predict_kernels(layout)
    settings, fits = layout.settings, layout.fits
    speeds = find_speeds(layout) if fits else []
    return Plan(
        version=1,
        model=settings.model,
        gpu=layout.card.name,
        gpus=gpus,
        tensor_parallel_size=settings.tensor_parallel_size,
        data_parallel_size=settings.data_parallel_size,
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
    )


def format_plan(plan: Plan) -> str:
    formats = " and ".join(["4-bit"] * plan.four_bit_weights + ["FP8"] * plan.fp8_weights)
    weights = f"{plan.dtype} with {formats} weights" if formats else plan.dtype
    flags = f"-tp {plan.tensor_parallel_size}" + f" -dp {plan.data_parallel_size}" * (plan.data_parallel_size > 1)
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
        sections += [_speed_table(plan), [f"Note: {note}" for note in plan.notes]]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def _host_kv_tokens(layout: Layout) -> int:
    """If the host's memory is unknown, only a size that was asked for counts."""
    rooms = []
    for shard, rank in zip(layout.shards, layout.ranks, strict=True):
        budget = HostBudget(layout.host.ranks, layout.host_bytes)
        budget.taken = rank.pinned
        most = budget.left if layout.host_bytes else sys.maxsize
        rooms.append(HostRoom(0 if layout.spec.encoder else layout.block_bytes(shard), most, default_bytes(budget)))
    return layout.groups.kv_tokens(count_host_blocks(layout.settings, rooms, layout.blocks), layout.settings.block_size)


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


def _speed_table(plan: Plan) -> list[str]:
    def number(value: float) -> str:
        return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"

    several = plan.tensor_parallel_size > 1
    lines = [f"{'Speed of a replica':<24}{'floor':>9}" + f"{'with collectives (estimate)':>30}" * several]
    for speed in plan.speeds:
        figures = f"{number(speed.floor):>9}" + f"{number(speed.with_collectives):>30}" * several
        lines.append(f"  {_WORKLOADS[speed.workload]:<22}{figures} {speed.unit}")
    return lines if plan.speeds else []


def _collectives(layout: Layout, has_kernels: bool) -> dict[str, str]:
    """Predicts `find_obstacle` in worker/collectives/selection.py, which decides before any trial."""
    ranks, is_amd = len(layout.shards), layout.card.vendor == "amd"
    if ranks == 1:
        return {}
    library = "RCCL" if is_amd else "NCCL"
    obstacles = {
        "--disable-custom-all-reduce": layout.settings.disable_custom_all_reduce,
        "ours has no LayerNorm": bool(layout.spec.encoder),
        "ours needs NVIDIA GPUs": is_amd,
        f"ours serves at most {GPUS_IN_A_HOST} GPUs": ranks > GPUS_IN_A_HOST,
        "ours needs the Triton kernels": not has_kernels,
    }
    obstacle = next((why for why, applies in obstacles.items() if applies), None)
    ours = f"ours up to 256 tokens, if a trial at start-up shows it right and faster; else {library}"
    return {"all_reduce": f"{library} ({obstacle})" if obstacle else ours, "all_gather": library}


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
    if found := find_as_fast(layout):
        fewer, chat = len(found[0].shards), found[1]
        replicas = ranks * settings.data_parallel_size // fewer
        # Replicas do not go with expert parallelism.
        spread = f" -dp {replicas}" if replicas > 1 and not settings.enable_expert_parallel else ""
        notes.append(
            f"{ranks} ranks are no faster than {fewer} for one chat: an estimated "
            f"{speeds[0].with_collectives:.2f} against {chat.with_collectives:.2f} ms a token. "
            f"Try -tp {fewer}{spread}, with {found[0].kv_tokens:,} KV tokens a replica."
        )
    if (idle := gpus - ranks * settings.data_parallel_size) > 0:
        notes.append(f"{idle} of the GPUs would be idle.")
    if ranks > 1 and speeds:
        link = link_of(layout)
        notes.append(
            f"The estimates assume {link.name}: {link.hop_seconds * 1e6:g} us for each doubling of the ranks, "
            f"and {link.bytes_per_second / 1e9:g} GB/s. `shardline doctor` measures a machine's own."
        )
    if not layout.card.bytes_per_second:
        notes.append("This card is not in the catalogue, so its speed is unknown.")
    return notes
