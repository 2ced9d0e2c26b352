"""`shardline plan`: what a model would get from some GPUs, before its weights are downloaded or loaded."""

import json
from dataclasses import asdict, replace
from typing import Annotated

from shardline.cli.serve import check_that_no_key_was_meant
from shardline.config.flags import Flag
from shardline.config.settings import COORDINATOR_ONLY, Settings
from shardline.config.values import parse_bytes
from shardline.errors import ConfigError


def plan(
    settings: Annotated[Settings, COORDINATOR_ONLY],
    gpus: Annotated[str | None, Flag("Such as 8xL40S, or 2x48GB by memory. By default, this machine's.")] = None,
    tensor_parallel_size: Annotated[
        int | None, Flag("Workers a copy. By default, all the GPUs divided by -dp.", "-tp")
    ] = None,
    data_parallel_size: Annotated[int, Flag("How many copies of the model.", "-dp")] = 1,
    host_memory: Annotated[
        int | None,
        Flag("Of a host, such as 1TB, for offloading. Without --gpus, this one's.", metavar="SIZE", parse=parse_bytes),
    ] = None,
    as_json: Annotated[bool, Flag("Print JSON, not tables.", name="--json")] = False,
) -> None:
    """Say whether a model fits some GPUs, and with what memory, context, kernels and speed. Loads no weights."""
    from shardline.checkpoint.tied_head import head_differs
    from shardline.coordinator.adapters import complete_settings
    from shardline.coordinator.front.launch import check_flags
    from shardline.coordinator.preflight import check_model, check_present_files
    from shardline.planning.advice import check_count, explain_misfit
    from shardline.planning.cards import card_of, parse_gpus
    from shardline.planning.memory import Layout
    from shardline.planning.report import format_plan, make_plan
    from shardline.system.gpus import find_gpus
    from shardline.system.host_memory import total_host_bytes

    check_that_no_key_was_meant(settings)
    check_flags(settings)
    cards = list(map(card_of, find_gpus())) if gpus is None else parse_gpus(gpus)
    if not cards:
        raise ConfigError("No GPU is visible here. Name the ones to plan for, such as --gpus 8xL40S or --gpus 2x48GB.")
    if tensor_parallel_size is None:
        tensor_parallel_size = max(1, len(cards) // max(1, data_parallel_size) // settings.pipeline_parallel_size)
    settings = replace(settings, tensor_parallel_size=tensor_parallel_size, data_parallel_size=data_parallel_size)
    shared_cards = check_count(settings, len(cards))
    card = min(cards[: settings.gang_size * data_parallel_size], key=lambda c: c.memory_bytes - c.taken_bytes)

    source, spec = check_model(settings)
    settings, _ = complete_settings(settings, spec)
    stored = check_present_files(settings, source, spec)
    names = spec.stored_names(stored)
    if spec.tied_embeddings and head_differs(stored, f"{names.embedding}.weight", f"{names.head}.weight"):
        spec = replace(spec, tied_embeddings=False)
    if host_memory is None:
        host_memory = total_host_bytes() if gpus is None else 0
    layout = Layout(settings, spec, card, shared_cards, host_memory)
    result = make_plan(layout, len(cards))
    print(json.dumps(asdict(result)) if as_json else format_plan(result), flush=True)
    if not result.fits:
        raise ConfigError(explain_misfit(layout, len(cards), result.remedies))
