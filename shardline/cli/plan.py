"""`shardline plan`: what a model would get from some GPUs, before its weights are downloaded or loaded."""

import json
from dataclasses import asdict, replace
from typing import Annotated, Literal

from shardline.cli.serve import check_that_no_key_was_meant
from shardline.config.flags import Flag
from shardline.config.settings import COORDINATOR_ONLY, Settings
from shardline.config.values import parse_bytes
from shardline.errors import ConfigError


def plan(
    settings: Annotated[Settings, COORDINATOR_ONLY],
    gpus: Annotated[str | None, Flag("Such as 8xL40S, or 2x48GB by memory. By default, this machine's.")] = None,
    tensor_parallel_size: Annotated[
        int | None, Flag("Workers a stage. By default, layouts are compared.", "-tp")
    ] = None,
    pipeline_parallel_size: Annotated[int | None, Flag("Compare only layouts with so many stages.", "-pp")] = None,
    data_parallel_size: Annotated[int | None, Flag("Compare only layouts with so many copies.", "-dp")] = None,
    hosts: Annotated[int | None, Flag("That the GPUs are in. By default, 8 share one.", least=1, most=1024)] = None,
    gpu_link: Annotated[Literal["pcie", "nvlink"] | None, Flag("Within a host, if not the card's usual one.")] = None,
    network_gbps: Annotated[float | None, Flag("Gbit/s from one host to the others.", least=0.1, most=1e5)] = None,
    host_memory: Annotated[
        int | None,
        Flag("Of a host, such as 1TB, for offloading. Without --gpus, this one's.", metavar="SIZE", parse=parse_bytes),
    ] = None,
    as_json: Annotated[bool, Flag("Print JSON, not tables.", name="--json")] = False,
) -> None:
    """Find a model's best layout on some GPUs, with its memory, context, kernels and speed. Loads no weights."""
    from shardline.checkpoint.tied_head import head_differs
    from shardline.coordinator.adapters import complete_settings
    from shardline.coordinator.front.launch import check_flags
    from shardline.coordinator.preflight import check_model, check_present_files
    from shardline.planning.advice import check_count, explain_misfit, fit_tower
    from shardline.planning.cards import card_of, on_hosts, parse_gpus
    from shardline.planning.layouts import GivenSizes, alternatives
    from shardline.planning.memory import Layout
    from shardline.planning.report import format_plan, make_plan
    from shardline.system.gpus import find_gpus
    from shardline.system.host_memory import total_host_bytes

    check_that_no_key_was_meant(settings)
    check_flags(settings)
    cards = list(map(card_of, find_gpus())) * (hosts or 1) if gpus is None else parse_gpus(gpus)
    if not cards:
        raise ConfigError("No GPU is visible here. Name the ones to plan for, such as --gpus 8xL40S or --gpus 2x48GB.")
    stages, replicas = (1 if size is None else size for size in (pipeline_parallel_size, data_parallel_size))
    ranks = max(1, len(cards) // max(1, stages * replicas)) if tensor_parallel_size is None else tensor_parallel_size
    settings = replace(settings, tensor_parallel_size=ranks, pipeline_parallel_size=stages, data_parallel_size=replicas)
    shared_cards = check_count(settings, len(cards))
    card = min(cards[: ranks * stages * replicas], key=lambda c: c.memory_bytes - c.taken_bytes)
    card = on_hosts(card, len(cards), hosts or (1 if gpus is None else None), gpu_link, network_gbps)

    source, spec = check_model(settings)
    settings, _ = complete_settings(settings, spec)
    stored = check_present_files(settings, source, spec)
    names = spec.stored_names(stored)
    if spec.tied_embeddings and head_differs(stored, f"{names.embedding}.weight", f"{names.head}.weight"):
        spec = replace(spec, tied_embeddings=False)
    if host_memory is None:
        host_memory = total_host_bytes() if gpus is None else 0
    layout = fit_tower(Layout(settings, spec, card, shared_cards, host_memory))
    compares = tensor_parallel_size is None and not shared_cards
    kept = GivenSizes(pipeline_parallel_size, data_parallel_size, settings.decode_context_parallel_size)
    result = make_plan(layout, len(cards), list(alternatives(layout, len(cards), kept)) if compares else ())
    print(json.dumps(asdict(result)) if as_json else format_plan(result), flush=True)
    if not result.fits:
        raise ConfigError(explain_misfit(layout, len(cards), result.remedies))
