"""Which version of each op runs. Decided from plain data, without torch, so that anyone can ask."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from shardline.kernels.platform import Platform
from shardline.latent_spec import LatentSpec
from shardline.model_spec import ModelSpec
from shardline.settings import Settings


@dataclass(frozen=True)
class Workload:
    dtype: str
    hidden: int
    key_width: int
    value_width: int
    fp8_weights: bool = False
    has_experts: bool = False
    group: int = 1  # Query heads for each KV head.
    block_size: int = Settings.block_size
    fp8_cache: bool = False
    latent: LatentSpec | None = None
    sinks: bool = False
    context: int = 0


def workload_of(spec: ModelSpec, dtype: str, settings: Settings) -> Workload:
    cache = (spec.heads // spec.kv_heads, settings.block_size, settings.kv_cache_dtype != "auto")
    widths = (spec.hidden, spec.head_dim, spec.value_dim)
    attention = (spec.latent, bool(spec.sinks), settings.max_model_len or spec.max_context)
    return Workload(dtype, *widths, bool(spec.fp8), bool(spec.mixture), *cache, *attention)


# Says why a version cannot run, or None if it can.
Need = Callable[[Platform, Workload], str | None]


@dataclass(frozen=True)
class Version:
    name: str
    module: str  # Under shardline.kernels; it has a function named as the op, if the op is one of Ops.
    needs: tuple[Need, ...] = ()
    # A version for a narrow case says here whether this is that case. Missing it needs no explaining.
    suits: Callable[[Platform, Workload], bool] = lambda platform, workload: True


@dataclass(frozen=True)
class Choice:
    version: Version
    reason: str | None  # Why a faster version was passed over.

    @property
    def label(self) -> str:
        return self.version.name + (f" ({self.reason})" if self.reason else "")


def _triton_target(platform: Platform, workload: Workload) -> str | None:
    if platform.vendor == "cpu":
        return "no GPU"
    if platform.vendor == "nvidia" and platform.capability < 80:
        return f"sm_{platform.capability} is older than sm_80"
    return None


def _hidden_fits_one_program(platform: Platform, workload: Workload) -> str | None:
    return f"hidden size {workload.hidden} is over 32768" if workload.hidden > 32768 else None


def _heads_fit_a_tile(platform: Platform, workload: Workload) -> str | None:
    widest = max(workload.key_width, workload.value_width)
    return f"head width {widest} is over 256" if widest > 256 else None


def _latents_fit_a_tile(platform: Platform, workload: Workload) -> str | None:
    if (latent := workload.latent) is None:
        return None
    return _first_over(kv_lora_rank=(latent.rank, 512), qk_rope_head_dim=(latent.turning, 64))


def _indexer_fits_a_tile(platform: Platform, workload: Workload) -> str | None:
    if workload.latent is None or (indexer := workload.latent.indexer) is None:
        return None
    return _first_over(
        index_n_heads=(indexer.heads, 64), index_head_dim=(indexer.width, 128), index_topk=(indexer.top_k, 2048)
    )


def _first_over(**sizes: tuple[int, int]) -> str | None:
    return next((f"{name} {size} is over {most}" for name, (size, most) in sizes.items() if size > most), None)


def _fp8_units(platform: Platform, workload: Workload) -> str | None:
    return None if platform.has_fp8 else f"{platform.name} has no FP8 units"


def _hopper(platform: Platform, workload: Workload) -> str | None:
    return None if platform.is_hopper else "cuBLAS scales by block on sm_90 only"


def _suits_cuda(platform: Platform, workload: Workload) -> bool:
    return platform.is_hopper and platform.has_nvrtc and workload.dtype != "float32"


def suits_cuda_attention(platform: Platform, workload: Workload) -> bool:
    plain_pages = workload.key_width == workload.value_width == 128 and not (workload.fp8_cache or workload.sinks)
    return _suits_cuda(platform, workload) and plain_pages and workload.block_size >= 64 and workload.group <= 16


def cuda_absorbs(rank: int, turning: int, fp8_cache: bool) -> bool:
    return (rank, turning) == (512, 64) and not fp8_cache


def cuda_expands(rank: int, turning: int, plain: int, value: int) -> bool:
    """Gathering the rows widens them, so any cache will do."""
    return cuda_absorbs(rank, turning, fp8_cache=False) and plain in (128, 192) and value in (128, 256)


def cuda_chooses(context: int) -> bool:
    return context <= 860_160  # The best score of every 16 keys must fit shared memory.


def _suits_cuda_latents(platform: Platform, workload: Workload) -> bool:
    if (latent := workload.latent) is None or not _suits_cuda(platform, workload):
        return False
    expands = not latent.indexer and cuda_expands(latent.rank, latent.turning, latent.plain, workload.value_width)
    return expands or cuda_absorbs(latent.rank, latent.turning, workload.fp8_cache)


def _suits_cuda_choice(platform: Platform, workload: Workload) -> bool:
    return _suits_cuda(platform, workload) and cuda_chooses(workload.context)


def _with_cuda(
    name: str, suits: Callable[[Platform, Workload], bool], versions: tuple[Version, ...]
) -> tuple[Version, ...]:
    """The Triton version's module hands over to kernels/hopper."""
    return replace(versions[0], name=name, suits=suits), *versions


def _versions(kernel: str, *needs: Need) -> tuple[Version, ...]:
    return (
        Version("triton", kernel, (_triton_target, *needs)),
        Version("reference", "reference"),
    )


# Fastest first. The reference comes last and needs nothing, so there is always a choice.
VERSIONS = {
    "prepare_batch": _versions("rows.batch"),
    "embed": _versions("elementwise.embedding"),
    "add_rms_norm": _versions("elementwise.rms_norm", _hidden_fits_one_program),
    "linear": _versions("matmul.linear"),
    "norm_linear": _versions("matmul.linear", _hidden_fits_one_program),
    "output_projection": _versions("matmul.linear"),
    "gated_mlp": _with_cuda("triton and CUDA", _suits_cuda, _versions("matmul.linear", _hidden_fits_one_program)),
    "fused_moe": _with_cuda("triton and CUDA", _suits_cuda, _versions("moe.fused_moe", _hidden_fits_one_program)),
    # How the ops above multiply FP8 weights. Masks let any N and K through; multiples of 16 load fastest.
    "scaled_matmul": (
        Version("triton and cuBLAS W8A8", "fused.blas_fp8", (_triton_target, _fp8_units, _hopper)),
        Version("triton W8A8", "fused.tiled", (_triton_target, _fp8_units)),
        Version("triton W8A16", "fused.tiled", (_triton_target,)),
        Version("reference", "reference.fp8"),
    ),
    "rope_and_cache": _versions("attention.rope"),
    "paged_attention": _with_cuda("CUDA", suits_cuda_attention, _versions("attention.paged", _heads_fit_a_tile)),
    "mla_attention": _with_cuda(
        "triton and CUDA", _suits_cuda_latents, _versions("mla.attention", _heads_fit_a_tile, _latents_fit_a_tile)
    ),
    "dsa_topk": _with_cuda("triton and CUDA", _suits_cuda_choice, _versions("mla.indexer", _indexer_fits_a_tile)),
    "draw_candidates": _versions("sampling.draw"),
    "commit_tokens": _versions("rows.batch"),
    "top_logprobs": _versions("sampling.logprobs"),
    "prepare_verification": _versions("drafts.verify"),
    "take_last_drawn": _versions("drafts.verify"),
    "append_draft": _versions("drafts.verify"),
    "look_up_drafts": _versions("drafts.verify"),
}


def choose_versions(platform: Platform, workload: Workload, force_reference: bool) -> dict[str, Choice]:
    needed = {
        "fused_moe": workload.has_experts,
        "scaled_matmul": workload.fp8_weights,
        "rope_and_cache": not workload.latent,
        "paged_attention": not workload.latent,
        "mla_attention": bool(workload.latent),
        "dsa_topk": bool(workload.latent and workload.latent.indexer),
    }
    return {
        op: Choice(versions[-1], "--kernels reference")
        if force_reference
        else _first_that_runs(versions, platform, workload)
        for op, versions in VERSIONS.items()
        if needed.get(op, True)
    }


def describe(choices: dict[str, Choice]) -> str:
    """One line: the exceptions by name, then the version that most ops got."""
    groups: dict[str, list[str]] = {}
    for op, choice in choices.items():
        groups.setdefault(choice.label, []).append(op)
    *exceptions, usual = sorted(groups, key=lambda label: len(groups[label]))
    named = [f"{label} for {', '.join(groups[label])}" for label in exceptions]
    return "; ".join([*named, f"{usual} for all {'other ops' if named else 'ops'}"])


def _first_that_runs(versions: tuple[Version, ...], platform: Platform, workload: Workload) -> Choice:
    reason = None
    for version in versions[:-1]:
        if not version.suits(platform, workload):
            continue
        unmet = [why for need in version.needs if (why := need(platform, workload))]
        if not unmet:
            return Choice(version, reason)
        reason = reason or unmet[0]
    return Choice(versions[-1], reason)
