"""What a model would get from some GPUs, by arithmetic on config.json. No torch, and no weights."""

from shardline.planning.advice import check_fit

__all__ = ["check_fit"]
