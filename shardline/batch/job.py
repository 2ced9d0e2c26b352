"""`shardline batch` on this machine, from the checks to the closing summary."""

import json
import logging
import math
import reprlib
import shlex
import time
from collections.abc import Collection
from contextlib import suppress
from itertools import groupby

from shardline.batch.answers import CUT_SHORT
from shardline.batch.identity import job_identity
from shardline.batch.inputs import Input, Survey
from shardline.batch.objects import Location
from shardline.batch.options import Options
from shardline.batch.output import Output, part_path, rows_in_a_part, saved_parts
from shardline.batch.progress import Progress
from shardline.batch.ray_session import ray_session
from shardline.batch.rows import SUCCESS_ENDING
from shardline.batch.sender import served_models
from shardline.errors import ConfigError, GenerationError
from shardline.system.files import reading

log = logging.getLogger(__name__)

_OLD_DEFAULTS = (
    "An earlier release began this job, so all of it keeps that release's defaults: a prompt with no max_tokens gets "
    "16 tokens, and fields such as bad_words are not sent. For today's defaults, choose another --output."
)


def run_job(options: Options, input_path: Location, output_path: Location) -> None:
    began = time.monotonic()
    source, output = (
        Input(input_path, options.request_defaults, bool(options.settings.lora_modules)),
        Output(output_path),
    )
    with output.claim():
        source.version_1 = output.resumes_version_1
        survey = source.survey()
        identity = job_identity(options, survey.digest, survey)
        part_rows = output.begin(identity, rows_in_a_part(survey.rows, source.size_bytes))
        parts = math.ceil(survey.rows / part_rows)

        def saved_rows() -> int:
            saved = saved_parts(output.folder).intersection(range(parts))
            return sum(min(part_rows, survey.rows - part * part_rows) for part in saved)

        if (saved := saved_rows()) == survey.rows or output.complete:
            log.info("Every row was already saved.")
        else:
            was_pinned = output.is_pinned
            _check_models(survey, options, output)
            if saved:
                log.info("Resuming: %s of %s rows are already saved.", f"{saved:,}", f"{survey.rows:,}")
                if source.version_1:
                    _check_saved_rows(source, output, part_rows)
                    log.warning(_OLD_DEFAULTS)
                if options.endpoint is not None and not was_pinned:
                    log.warning("The saved rows have no system_fingerprint, so a changed checkpoint cannot be noticed.")
            try:
                progress = Progress(survey.rows, saved, options.shows_bar)
                _answer(options, source, survey, output, part_rows, progress)
            except BaseException:
                with suppress(ConfigError):  # An object store that is out of reach.
                    saved = saved_rows()
                if saved:
                    log.info("%s of %s rows are saved. The same command resumes.", f"{saved:,}", f"{survey.rows:,}")
                raise
        _summarise(output.finish(parts), output.path, time.monotonic() - began)


def _check_models(survey: Survey, options: Options, output: Output) -> None:
    """Refuse an input in which no row names a served model, such as one written for another service."""
    served: Collection[str] = [*options.model_names, *options.settings.adapter_sources]
    if options.endpoint is not None:
        models = served_models(options.server(), options.max_tokens)
        output.pin_server(models.joint_fingerprint(options.model_names[0], survey.models))
        served = models.contexts
    if set(served).isdisjoint(survey.models):
        name = survey.models[0]
        whose = "Start the server with" if options.endpoint else "Pass"
        raise ConfigError(
            f"The rows ask for the model {reprlib.repr(name)}, not {options.model_names[0]!r}. "
            f"{whose} --served-model-name {shlex.quote(name[:200])}, or change the rows."
        )


def _check_saved_rows(source: Input, output: Output, part_rows: int) -> None:
    """Parts are known by row numbers, so an earlier release must have split the input into the same rows."""
    saved = saved_parts(output.folder)
    for number, rows in groupby(source.rows(), lambda row: (row.number - 1) // part_rows):
        if number in saved:
            saved.remove(number)
            lines = part_path(output.folder, number).read_bytes().splitlines()
            if [json.loads(line)["custom_id"] for line in lines] != [row.custom_id for row in rows]:
                raise output.mismatch(f"other rows in part {number}, as an earlier release read the input")
    if saved:
        raise output.mismatch("more rows, as an earlier release read the input")


def _answer(
    options: Options, source: Input, survey: Survey, output: Output, part_rows: int, progress: Progress
) -> None:
    with ray_session(options), progress:
        from shardline.batch.parts import answer_parts
        from shardline.batch.pipeline import execute

        execute(
            options,
            lambda board: answer_parts(board, options, source, part_rows, output.folder),
            progress,
            lambda served: output.pin_server(served.joint_fingerprint(options.model_names[0], survey.models)),
        )
    log.info("%s", progress.summary())


def _summarise(files: list[Location], output: Location, seconds: float) -> None:
    """Log the totals. They are counted from the output files, so that they cover earlier runs too."""
    rows, errors, cut_short, first = 0, 0, 0, ""
    for path in files:
        with reading(path), path.open("rb") as lines:
            for line in lines:
                rows += 1
                cut_short += any(mark in line for mark in CUT_SHORT)
                if not line.endswith(SUCCESS_ENDING):
                    errors += 1
                    first = first or "{file}, line {line}: {message}".format_map(json.loads(line)["error"])
    log.info("%s", f"Done in {seconds:,.0f} s: {rows - errors:,} answers and {errors:,} errors are in {output}")
    if cut_short:
        log.warning(
            "%s", f'{cut_short:,} answers were cut short by max_tokens or the context (finish_reason "length").'
        )
    if errors == rows:
        raise GenerationError(f"Every row failed. The first is {first}")
    if errors:
        log.info("The first error is %s", first)
