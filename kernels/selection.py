"""Which version of each op runs. Decided from plain data, without torch, so that anyone can ask."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Platform:
    vendor: Literal["nvidia", "amd", "cpu"]
    name: str = "CPU"
    capability: int = 0  # 90 for sm_90.
    shared_memory_bytes: int = 0  # The most that one program may take.
    processors: int = 1  # Streaming multiprocessors or compute units.

    @property
    def fp8_dtype(self) -> str:
        """The format in which FP8 weights are held. MI300's units know only fnuz."""
        return "float8_e4m3fnuz" if (self.vendor, self.capability) == ("amd", 94) else "float8_e4m3fn"


@dataclass(frozen=True)
class Workload:
    dtype: str
    hidden: int
    key_width: int
    value_width: int
    fp8_weights: bool = False
    has_experts: bool = False


# Says why a version cannot run, or None if it can.
Need = Callable[[Platform, Workload], str | None]


@dataclass(frozen=True)
class Version:
    name: str
    module: str  # Under shardline.kernels; it has a function named as the op.
    needs: tuple[Need, ...] = ()


@dataclass(frozen=True)
class Choice:
    version: Version
    reason: str | None  # Why a faster version was passed over.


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


def _versions(fused: str, reference: str, *needs: Need) -> tuple[Version, ...]:
    return (
        Version("triton", f"fused.{fused}", (_triton_target, *needs)),
        Version("reference", f"reference.{reference}"),
    )


# Fastest first. The reference comes last and needs nothing, so there is always a choice.
VERSIONS = {
    "prepare_batch": _versions("rows", "rows"),
    "embed": _versions("elementwise", "dense"),
    "add_rms_norm": _versions("elementwise", "dense", _hidden_fits_one_program),
    "linear": _versions("products", "dense"),
    "norm_linear": _versions("products", "dense", _hidden_fits_one_program),
    "gated_mlp": _versions("products", "dense", _hidden_fits_one_program),
    "mix_experts": _versions("experts", "experts", _hidden_fits_one_program),
    "rope_and_cache": _versions("rope", "attention"),
    "paged_attention": _versions("attention", "attention", _heads_fit_a_tile),
    "draw_candidates": _versions("sampling", "sampling"),
    "commit_tokens": _versions("rows", "rows"),
    "top_logprobs": _versions("logprobs", "sampling"),
}


def choose_versions(platform: Platform, workload: Workload, force_reference: bool) -> dict[str, Choice]:
    if force_reference:
        return {op: Choice(versions[-1], "--kernels reference") for op, versions in VERSIONS.items()}
    return {op: _first_that_runs(versions, platform, workload) for op, versions in VERSIONS.items()}


def describe(choices: dict[str, Choice]) -> str:
    groups: dict[str, list[str]] = {}
    for op, choice in choices.items():
        label = choice.version.name + (f" ({choice.reason})" if choice.reason else "")
        groups.setdefault(label, []).append(op)
    return "; ".join(
        f"{label} for {', '.join(ops) if len(groups) > 1 else 'all ops'}" for label, ops in groups.items()
    )


def _first_that_runs(versions: tuple[Version, ...], platform: Platform, workload: Workload) -> Choice:
    reason = None
    for version in versions[:-1]:
        unmet = [why for need in version.needs if (why := need(platform, workload))]
        if not unmet:
            return Choice(version, reason)
        reason = reason or unmet[0]
    return Choice(versions[-1], reason)
