"""`shardline tune`: measure the best tiles for a model's GEMMs on this GPU."""

from pathlib import Path
from typing import Annotated

from shardline.cli.command_line import parse_settings
from shardline.config.flags import Flag
from shardline.errors import ConfigError


def tune(
    model: Annotated[str, Flag("A Hugging Face Hub name, or a folder. Only config.json is read.", positional=True)],
    serve_flags: Annotated[
        list[str] | None, Flag("The flags that serve will get, after --.", positional=True, metavar="[-- SERVE_FLAGS]")
    ] = None,
    output: Annotated[Path | None, Flag("The table's folder, if not the cache that serve reads.")] = None,
) -> None:
    """Time tile sizes for a model on this GPU, and store the best for serve to use."""
    settings = parse_settings([model, *(serve_flags or [])])  # First, since it may say where the Hub's cache is.

    from shardline.checkpoint.hub import fetch_config
    from shardline.models.draft import with_draft
    from shardline.models.families import spec_for

    spec = spec_for(fetch_config(model, settings.revision), settings)
    if spec.encoder:
        raise ConfigError(f"{model} is an encoder, whose GEMMs are left to BLAS. It has nothing to tune.")
    if (speculation := settings.speculation) and speculation.model:
        spec = with_draft(spec, settings, fetch_config(speculation.model, speculation.revision))

    from shardline.worker.tools.tune import tune_model

    print(tune_model(settings, spec, output))
