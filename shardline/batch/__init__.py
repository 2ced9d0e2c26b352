"""Batch inference on Ray. `generate` is its one public name; docs/batch.md describes it and the command."""

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from shardline.config.settings import Settings
from shardline.errors import ConfigError
from shardline.system.keys import keys_from_environment

if TYPE_CHECKING:
    from ray.data import Dataset

__all__ = ["generate"]


def generate(
    dataset: "Dataset",
    model: str,
    *,
    max_tokens: int | None = None,
    temperature: float | None = None,
    endpoint: str | None = None,
    concurrency: int | None = None,
    placement_timeout: float | None = None,
    **settings: Any,
) -> "Dataset":
    """Answer each row of a Ray dataset, and return the rows with the answers in new columns.

    The arguments are the flags of `shardline batch`, such as `tensor_parallel_size=2`. The work is done before this
    returns, so the GPUs are free again by then. Raises ShardlineError if the job as a whole cannot go on.
    """
    from shardline.batch.dataset import answer_dataset
    from shardline.batch.options import Options

    if endpoint is not None and not settings.get("api_key"):
        settings["api_key"] = keys_from_environment()
    options = Options(Settings(model, **settings), max_tokens, temperature, endpoint, concurrency, placement_timeout)
    return answer_dataset(dataset, options)


def require_ray() -> None:
    if missing := [name for name in ("ray", "pyarrow", "pandas") if find_spec(name) is None]:
        raise ConfigError(f"Batch jobs need {missing[0]}, which is not installed. Run: pip install 'shardline[ray]'")
