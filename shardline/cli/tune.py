"""`shardline tune`: measure the best tiles for a model's matrix products on this GPU."""

from pathlib import Path
from typing import Annotated

import typer

from shardline.cli.flags import parse_settings


def tune(
    model: Annotated[str, typer.Argument(help="A Hugging Face Hub name, or a folder. Only config.json is read.")],
    serve_flags: Annotated[
        list[str] | None, typer.Argument(help="The flags that serve will get, after --.", metavar="[-- SERVE_FLAGS]")
    ] = None,
    output: Annotated[Path | None, typer.Option(help="The table's folder, if not the cache that serve reads.")] = None,
) -> None:
    """Time tile sizes for a model on this GPU, and store the best for serve to use."""
    settings = parse_settings([model, *(serve_flags or [])])  # First, since it may say where the Hub's cache is.

    from shardline.checkpoint.hub import fetch_config
    from shardline.models.families import load_model_spec

    spec = load_model_spec(fetch_config(model, settings.revision), settings.hf_overrides, settings.quantization)

    from shardline.worker.tools.tune import tune_model

    print(tune_model(settings, spec, output))
