"""`shardline bench`: time the standard workloads on a server with random weights, or load any server at a URL."""

import json
import logging
import math
import os
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from shardline.cli.command_line import parse_settings
from shardline.config.flags import Flag
from shardline.config.values import parse_token_count
from shardline.errors import ConfigError, UnavailableError
from shardline.system.keys import clean_key, client_key

if TYPE_CHECKING:
    from shardline.bench.endpoint import Target
    from shardline.bench.load import Stage

log = logging.getLogger(__name__)

_CONTEXT = 32768
_RATES = "1,2,4,8"
_SECONDS_A_RATE = 30
_REQUESTS_AT_ONCE = 200
_MOST_REQUESTS = 1_000_000  # Each is remembered until its rate ends.
_FOR_BOTH_MODES = ("--model", "--url", "--json")
_FOR_WORKLOADS = {
    "--workloads": "use --request-rate, --input-len and --output-len",
    "--draft-acceptance": "it needs a server with random weights",
    "--json-schema": "it is for the standard workloads",
}
_url_option = partial(Flag, group="With --url")
_length = partial(_url_option, metavar="TOKENS", parse=parse_token_count, least=1, most=10_000_000)


def bench(
    given: list[str],
    model: Annotated[
        str | None,
        Flag(
            "A Hugging Face Hub name, or a folder. Only config.json is read. "
            "With --url: a name that the server has, by default its first.",
            positional=True,
        ),
    ] = None,
    serve_flags: Annotated[
        list[str] | None, Flag("More flags for serve, after --.", positional=True, metavar="[-- SERVE_FLAGS]")
    ] = None,
    workloads: Annotated[
        str,
        Flag(
            "Which to run. Also chat=N, with N tokens in; users=N, a closed loop of N clients; arrivals=R, "
            "R requests a second; agents; and turn, which reads the model's tokenizer."
        ),
    ] = "chat,long,prefill,batch64,mixed,start",
    draft_acceptance: Annotated[
        float | None, Flag("Force this share of a draft head's tokens to be kept, since random weights cannot draft.")
    ] = None,
    json_schema: Annotated[bool, Flag("Hold every reply to a JSON schema. Reads the model's tokenizer.")] = False,
    as_json: Annotated[bool, Flag("Print JSON, not a table.", name="--json")] = False,
    url: Annotated[str | None, Flag("Load this OpenAI-compatible server, and start none.")] = None,
    request_rate: Annotated[
        list[str] | None,
        _url_option(f"Requests a second, one run for each; inf sends all at once. Default: {_RATES}.", metavar="RATES"),
    ] = None,
    duration: Annotated[float | None, _url_option(f"Seconds at each rate. Default: {_SECONDS_A_RATE}.")] = None,
    num_prompts: Annotated[
        int | None,
        _url_option(f"Requests at each rate, in place of --duration; for inf, {_REQUESTS_AT_ONCE} if unset."),
    ] = None,
    input_len: Annotated[int, _length("Words in a prompt, each about a token.")] = 512,
    output_len: Annotated[int, _length("Tokens in a reply.")] = 128,
    seed: Annotated[int, _url_option("Fixes the arrival times. Prompts are always fresh.")] = 0,
    timeout: Annotated[float, _url_option("Seconds after which a request counts as failed.")] = 600,
    api_key: Annotated[str | None, _url_option("The server's key. Else SHARDLINE_API_KEY or OPENAI_API_KEY.")] = None,
    ca_file: Annotated[Path | None, _url_option("The PEM authority that signed the server's certificate.")] = None,
    plot: Annotated[Path | None, _url_option("Write latency against throughput to this .svg file.")] = None,
) -> None:
    """Time standard workloads beside the hardware's floor or, with --url, load a running server at given rates."""
    _refuse_the_other_mode(given, model)
    if url is None:
        if model is None:
            raise ConfigError("Name a MODEL to time, or pass --url to load a running server.")
        _time_workloads(model, serve_flags or [], workloads, draft_acceptance, json_schema, as_json)
        return
    from shardline.bench.endpoint import Target

    key = client_key(api_key)
    if key is None and api_key is None and (fallback := os.environ.get("OPENAI_API_KEY")):
        key = clean_key(fallback, "OPENAI_API_KEY")
    target = Target(url, model, key, ca_file, input_len, output_len, _positive("--timeout", timeout))
    _load_server(target, plan_stages(",".join(request_rate or [_RATES]), duration, num_prompts), seed, plot, as_json)


def _refuse_the_other_mode(given: list[str], model: str | None) -> None:
    if "--url" not in given:
        if stray := [flag for flag in given if flag not in (*_FOR_BOTH_MODES, *_FOR_WORKLOADS, "--serve-flags")]:
            raise ConfigError(f"{stray[0]} needs --url. Flags for serve go after --.")
    elif stray := [flag for flag in given if flag in _FOR_WORKLOADS]:
        raise ConfigError(f"{stray[0]} does not go with --url; {_FOR_WORKLOADS[stray[0]]}.")
    elif "--serve-flags" in given or (model or "").startswith("-"):
        raise ConfigError("--url starts no server, so it takes one MODEL at most and no flags for serve.")


def plan_stages(rates_text: str, duration: float | None, num_prompts: int | None) -> list["Stage"]:
    from shardline.bench.load import Stage

    try:
        rates = [float(rate) for rate in rates_text.split(",")]
    except ValueError:
        rates = []
    if not rates or not all(rate > 0 for rate in rates):
        raise ConfigError(f"--request-rate is '{rates_text}'; it must list numbers above 0, such as 0.5,2,8,inf.")
    if duration is not None and set(rates) == {math.inf}:
        raise ConfigError("--request-rate inf sends all at once, so it takes --num-prompts, not --duration.")
    if duration is not None and num_prompts is not None and math.inf not in rates:
        raise ConfigError("--duration and --num-prompts both set the length of a run; pass only one.")
    seconds = _SECONDS_A_RATE if duration is None else _positive("--duration", duration)
    stages = []
    for rate in rates:
        if num_prompts is not None and (duration is None or rate == math.inf):
            requests = _positive("--num-prompts", num_prompts)
        else:
            requests = _REQUESTS_AT_ONCE if rate == math.inf else rate * seconds
        if not 1 <= requests <= _MOST_REQUESTS:
            raise ConfigError(
                f"Rate {rate:g} would send {requests:,.10g} requests; it must send 1 to {_MOST_REQUESTS:,}. "
                "Change --duration or --num-prompts."
            )
        stages.append(Stage(rate, round(requests)))
    return stages


def _positive(flag: str, value: float) -> float:
    if not 0 < value < math.inf:
        raise ConfigError(f"{flag} is {value}; it must be a finite number above 0.")
    return value


def _load_server(target: "Target", stages: list["Stage"], seed: int, plot: Path | None, as_json: bool) -> None:
    import uvloop

    from shardline.bench.load import LoadReport, run_load
    from shardline.bench.load_table import format_table
    from shardline.bench.plot import check_plot_path, write_plot

    if plot:
        check_plot_path(plot)
    report, interrupted = LoadReport(), False
    try:
        uvloop.run(run_load(target, stages, seed, report))
    except KeyboardInterrupt:
        interrupted = True
    if report.results:
        print(json.dumps(asdict(report)) if as_json else format_table(report), flush=True)
    for warning in report.warnings:
        log.warning("%s", warning)
    any_succeeded = any(result.succeeded for result in report.results)
    if plot and any_succeeded:
        write_plot(plot, report)
    if interrupted:
        raise SystemExit(130)
    if not (report.complete and any_succeeded):
        raise UnavailableError(f"No request succeeded at rate {report.results[-1].label}. See the server's log.")


def _time_workloads(
    model: str, serve_flags: list[str], workloads: str, draft_acceptance: float | None, json_schema: bool, as_json: bool
) -> None:
    # Our children only exec. gRPC's fork handlers would have nothing to do, and say so on each launch.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    import uvloop

    from shardline.bench.run import format_table, run_benchmark
    from shardline.checkpoint.hub import fetch_config
    from shardline.models.families import spec_for
    from shardline.planning.workloads import WORKLOADS, find_workload

    names = [name.strip() for name in workloads.split(",")]
    chosen = {name: find_workload(name) for name in names if name != "start"}
    fixed = ["--load-format", "dummy", "--port", "0", "--grpc-port", "0"]
    fixed += [] if json_schema or "turn" in names else ["--skip-tokenizer-init"]
    args = [model, *fixed, *serve_flags]
    settings = parse_settings(args)
    if draft_acceptance is not None:
        if json_schema:
            raise ConfigError("--draft-acceptance would keep drafts that break --json-schema. Pass only one.")
        if not (settings.speculation and (settings.speculation.method == "mtp" or settings.speculation.model)):
            raise ConfigError(
                "--draft-acceptance needs a draft head or model, as in: -- --speculative-config.method mtp"
            )
        if not 0 <= draft_acceptance <= 1:
            raise ConfigError(f"--draft-acceptance is {draft_acceptance}; it must be from 0 to 1, such as 0.7.")
        args += ["--speculative-config.forced_acceptance", str(draft_acceptance)]
        settings = parse_settings(args)
    spec = spec_for(fetch_config(model, settings.revision), settings)
    if spec.pooler:
        raise ConfigError(f"{model} is a pooling model, and these workloads generate text. Choose one that does.")
    context = settings.max_model_len or min(_CONTEXT, spec.max_context)
    if too_long := [name for name, workload in chosen.items() if workload.context > context]:
        fitting = [name for name, workload in WORKLOADS.items() if workload.context <= context]
        raise ConfigError(
            f"The context of {context} tokens is too short for {' and '.join(too_long)}. "
            f"Pass --workloads {','.join([*fitting, 'start'])}."
        )
    report = uvloop.run(run_benchmark(settings, [*args, "--max-model-len", str(context)], spec, names, json_schema))
    print(json.dumps(asdict(report)) if as_json else format_table(report))
