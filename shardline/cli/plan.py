"""`shardline plan`: what a model would get from some GPUs, before anything is downloaded or loaded."""

import json
from dataclasses import asdict, fields, replace
from typing import TYPE_CHECKING, Annotated

import typer

from shardline.cli.flags import with_settings
from shardline.errors import ConfigError
from shardline.settings import Settings

if TYPE_CHECKING:
    from shardline.planning.cards import Card
    from shardline.planning.memory import Layout

_SERVES_FLAGS = {
    *("model", "revision", "hf_overrides", "load_format", "dtype", "quantization", "kv_cache_dtype"),
    *("enable_expert_parallel", "expert_placement_strategy", "kernels", "enforce_eager", "disable_custom_all_reduce"),
    *("max_model_len", "max_num_seqs", "max_num_batched_tokens", "gpu_memory_utilization", "block_size"),
    *("num_gpu_blocks_override", "speculative_config"),
}


@with_settings(without={field.name for field in fields(Settings)} - _SERVES_FLAGS)
def plan(
    settings: Settings,
    gpus: Annotated[
        str | None, typer.Option(help="Such as 8xL40S, or 2x48GB by memory. By default, this machine's.")
    ] = None,
    tensor_parallel_size: Annotated[
        int | None,
        typer.Option("--tensor-parallel-size", "-tp", help="Workers a copy. By default, all the GPUs divided by -dp."),
    ] = None,
    data_parallel_size: Annotated[
        int, typer.Option("--data-parallel-size", "-dp", help="How many copies of the model.")
    ] = 1,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not tables.")] = False,
) -> None:
    """Say whether a model fits some GPUs, and with what memory, context, kernels and speed. Reads only config.json."""
    from shardline.coordinator.capacity import check_context
    from shardline.files import read_json_object
    from shardline.hub import fetch_config
    from shardline.model_spec import load_model_spec
    from shardline.planning.advice import check_count, explain_misfit
    from shardline.planning.cards import parse_gpus
    from shardline.planning.memory import Layout
    from shardline.planning.report import format_plan, make_plan
    from shardline.planning.weights import find_unconverted

    cards = _cards_here() if gpus is None else parse_gpus(gpus)
    if tensor_parallel_size is None:
        tensor_parallel_size = max(1, len(cards) // max(1, data_parallel_size))
    settings = replace(settings, tensor_parallel_size=tensor_parallel_size, data_parallel_size=data_parallel_size)
    shared_cards = check_count(settings, len(cards))
    card = min(cards[: tensor_parallel_size * data_parallel_size], key=lambda c: c.memory_bytes - c.taken_bytes)

    folder = fetch_config(settings.model, settings.revision)
    spec = load_model_spec(folder, settings.hf_overrides, settings.quantization)
    check_context(settings, spec)
    if speculation := settings.speculation:
        speculation.check_model(spec.architecture, spec.draft_layers)
    unconverted = {}
    if spec.fp8 and not spec.fp8.while_loading and settings.load_format != "dummy":
        unconverted = find_unconverted(read_json_object(folder / "config.json"), spec)
    layout = Layout(settings, spec, card, unconverted, shared_cards)
    result = make_plan(layout, len(cards), _kernels(layout))
    print(json.dumps(asdict(result)) if as_json else format_plan(result), flush=True)
    if not result.fits:
        raise ConfigError(explain_misfit(layout, len(cards), result.remedies))


def _cards_here() -> list["Card"]:
    from shardline.gpus import find_gpus
    from shardline.planning.cards import card_of

    if cards := [card_of(gpu) for gpu in find_gpus()]:
        return cards
    raise ConfigError("No GPU is visible here. Name the ones to plan for, such as --gpus 8xL40S or --gpus 2x48GB.")


def _kernels(layout: "Layout") -> dict[str, str]:
    from shardline.kernels.selection import Platform, choose_versions, workload_of

    platform = Platform(layout.card.vendor, layout.card.name, layout.card.capability)
    workload = workload_of(layout.spec, layout.dtype, layout.settings)
    choices = choose_versions(platform, workload, layout.settings.kernels == "reference")
    return {op: choice.label for op, choice in choices.items()}
