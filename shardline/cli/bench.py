"""`shardline bench`: time the standard workloads on a server with random weights."""

import json
import os
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from shardline.cli.flags import parse_settings
from shardline.errors import ConfigError

if TYPE_CHECKING:
    from shardline.bench.run import Report

_CONTEXT = 32768


def bench(
    model: Annotated[str, typer.Argument(help="A Hugging Face Hub name, or a folder. Only config.json is read.")],
    serve_flags: Annotated[
        list[str] | None, typer.Argument(help="More flags for serve, after --.", metavar="[-- SERVE_FLAGS]")
    ] = None,
    workloads: Annotated[str, typer.Option(help="Which to run.")] = "chat,long,prefill,batch64,mixed,start",
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
) -> None:
    """Time standard workloads through the coordinator and gRPC, beside the hardware's floor."""
    # Our children only exec. gRPC's fork handlers would have nothing to do, and say so on each launch.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    import uvloop

    from shardline.bench.run import run_benchmark
    from shardline.bench.workloads import WORKLOADS
    from shardline.hub import fetch_config
    from shardline.model_spec import load_model_spec

    names, known = [name.strip() for name in workloads.split(",")], [*WORKLOADS, "start"]
    if unknown := [name for name in names if name not in known]:
        raise ConfigError(f"--workloads has '{unknown[0]}'; it must list some of {','.join(known)}.")
    fixed = ["--load-format", "dummy", "--skip-tokenizer-init", "--port", "0", "--grpc-port", "0"]
    args = [model, *fixed, *(serve_flags or [])]
    settings = parse_settings(args)
    spec = load_model_spec(fetch_config(model, settings.revision), settings.hf_overrides, settings.quantization)
    context = settings.max_model_len or min(_CONTEXT, spec.max_context)
    if too_long := [name for name in names if name in WORKLOADS and WORKLOADS[name].context > context]:
        raise ConfigError(
            f"The context of {context} tokens is too short for {' and '.join(too_long)}. "
            f"Pass --workloads {','.join(name for name in known if name not in too_long)}."
        )
    report = uvloop.run(run_benchmark(settings, [*args, "--max-model-len", str(context)], spec, names))
    print(json.dumps(asdict(report)) if as_json else _table(report))


def _table(report: "Report") -> str:
    lines = [
        f"{report.model}, {report.dtype}, on {report.ranks} x {report.device} "
        f"({report.bytes_per_second / 1e12:.3g} TB/s, {report.flops / 1e12:.3g} TFLOP/s)",
        f"{'workload':<22}{'measured':>10}{'floor':>10}{'busy':>7}  unit",
    ]
    for figure in report.figures:
        floor = "" if figure.floor is None else _number(figure.floor)
        busy = "" if figure.device_busy is None else f"{figure.device_busy:.0%}"
        unit = figure.unit
        if figure.distinct_experts is not None:
            unit = f"{unit:<10}{figure.distinct_experts:.1f} distinct experts a layer and step"
        lines.append(f"{figure.name:<22}{_number(figure.value):>10}{floor:>10}{busy:>7}  {unit}")
    return "\n".join(lines)


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.2f}"
