"""`shardline batch` on this machine, from the checks to the closing summary."""

import json
import logging
import math
import reprlib
import shlex
import time
from collections.abc import Collection
from pathlib import Path

from shardline.batch.identity import job_identity
from shardline.batch.inputs import Input, Survey
from shardline.batch.options import Options
from shardline.batch.output import Output, rows_in_a_part, saved_parts
from shardline.batch.progress import Progress
from shardline.batch.ray_session import ray_session
from shardline.batch.rows import SUCCESS_ENDING
from shardline.batch.sender import served_models
from shardline.errors import ConfigError, GenerationError

log = logging.getLogger(__name__)


def run_job(options: Options, input_path: Path, output_path: Path) -> None:
    began = time.monotonic()
    source, output = Input(input_path, options.request_defaults), Output(output_path)
    with output.claim():
        survey = source.survey()
        identity = job_identity(options, survey.digest)
        part_rows = output.begin(identity, rows_in_a_part(survey.rows, survey.size_bytes))
        parts = math.ceil(survey.rows / part_rows)

        def saved_rows() -> int:
            saved = saved_parts(output.folder).intersection(range(parts))
            return sum(min(part_rows, survey.rows - part * part_rows) for part in saved)

        if output.complete or saved_rows() == survey.rows:
            log.info("Every row was already saved.")
        else:
            _check_models(survey, options)
            if saved := saved_rows():
                log.info("Resuming: %s of %s rows are already saved.", f"{saved:,}", f"{survey.rows:,}")
            try:
                _answer(options, source, output, part_rows, Progress(survey.rows, saved, options.shows_bar))
            except BaseException:
                if saved := saved_rows():
                    log.info("%s of %s rows are saved. The same command resumes.", f"{saved:,}", f"{survey.rows:,}")
                raise
        _summarise(output.finish(parts), output.path, time.monotonic() - began)


def _check_models(survey: Survey, options: Options) -> None:
    """A file written for another service names that service's model in every row."""
    served: Collection[str] = options.model_names
    if options.endpoint is not None:
        served = served_models(options.server(), options.max_tokens)
    if set(served).isdisjoint(survey.models):
        name = survey.models[0]
        whose = "Start the server with" if options.endpoint else "Pass"
        raise ConfigError(
            f"The rows ask for the model {reprlib.repr(name)}, not {options.model_names[0]!r}. "
            f"{whose} --served-model-name {shlex.quote(name[:200])}, or change the rows."
        )


def _answer(options: Options, source: Input, output: Output, part_rows: int, progress: Progress) -> None:
    with ray_session(options), progress:
        from shardline.batch.parts import answer_parts
        from shardline.batch.pipeline import execute

        execute(options, lambda board: answer_parts(board, options, source, part_rows, output.folder), progress)
    log.info("%s", progress.summary())


def _summarise(files: list[Path], output: Path, seconds: float) -> None:
    """From the files themselves, so that it covers earlier runs too."""
    rows, errors, first = 0, 0, ""
    for path in files:
        with path.open("rb") as lines:
            for line in lines:
                rows += 1
                if not line.endswith(SUCCESS_ENDING):
                    errors += 1
                    first = first or "{file}, line {line}: {message}".format_map(json.loads(line)["error"])
    log.info("%s", f"Done in {seconds:,.0f} s: {rows - errors:,} answers and {errors:,} errors are in {output}")
    if errors == rows:
        raise GenerationError(f"Every row failed. The first is {first}")
    if errors:
        log.info("The first error is %s", first)
