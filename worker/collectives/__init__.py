"""Collectives over the gang: our own all-reduce where it has proved itself, else NCCL on GPUs and gloo on CPUs."""

from shardline.worker.collectives.group import Group

__all__ = ["Group"]
