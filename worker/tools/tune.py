"""`shardline tune`: find the matmuls that a model runs, time the kernels for each, and store the best."""

import logging
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardline.checkpoint.inventory import Inventory
from shardline.config.settings import Settings
from shardline.errors import ConfigError
from shardline.kernels.dispatch import Dispatcher
from shardline.kernels.layouts import Norm
from shardline.kernels.matmul import MATMUL
from shardline.kernels.matmul.shapes import Matmul
from shardline.kernels.ops import Ops
from shardline.kernels.platform import Platform
from shardline.kernels.runtime.launcher import Launcher
from shardline.kernels.tuning import search
from shardline.kernels.tuning.tables import read_table, table_path, write_table
from shardline.models.defaults import LARGE_GPU_STEP_TOKENS, gemv_tokens
from shardline.models.spec import ModelSpec
from shardline.worker.assembly import assemble
from shardline.worker.collectives import Group
from shardline.worker.device import check_triton_toolchain, describe_device, usable_cores
from shardline.worker.step.runner import Runner
from shardline.worker.step.warmup import warm_up

log = logging.getLogger(__name__)

_MOST_COMPILERS = 16  # Each holds a context on the GPU.


def tune_model(settings: Settings, spec: ModelSpec, folder: Path | None) -> Path:
    """Returns the table's path. It is saved after every matmul, so an interrupted run keeps what it found."""
    if not torch.cuda.is_available():
        raise ConfigError("Tuning needs a GPU, and torch finds none. Run it on the kind of GPU that will serve.")
    check_triton_toolchain()
    platform = _launcher().platform
    path = table_path(platform, folder)
    table = read_table(path)
    write_table(path, table)  # Fail now if it cannot be written.
    matmuls = matmuls_of(settings, spec, platform)
    log.info("Compiling candidates for %d matmuls", len(matmuls))
    compilers = min(usable_cores(), _MOST_COMPILERS)
    with ProcessPoolExecutor(compilers, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(_compile, matmuls))
    with torch.cuda.stream(torch.cuda.Stream()):  # type: ignore[no-untyped-call]
        for matmul in matmuls:
            best, seconds, default_seconds = search.fastest(_launcher(), matmul)
            table[matmul.table_key] = best
            write_table(path, table)
            shape = f"{matmul.role} {matmul.arithmetic} {matmul.outputs}x{matmul.inputs}, {matmul.tokens} tokens"
            log.info("%s: %s, %.1f us (untuned %.1f)", shape, best.implementation, seconds * 1e6, default_seconds * 1e6)
    return path


def matmuls_of(settings: Settings, spec: ModelSpec, platform: Platform) -> list[Matmul]:
    """The matmuls of all ranks, found by running the model on tensors that hold no data."""
    settings = replace(settings, pipeline_parallel_size=1)  # Stages have the whole model's shapes.
    meta, dispatcher = torch.device("meta"), Dispatcher(platform)
    recorder = _Recorder(dispatcher, meta, gemv_tokens(spec, settings.tensor_parallel_size))
    ops, settings = Ops(recorder), replace(settings, decode_context_parallel_size=1)  # It changes no matmul.
    step_tokens = settings.max_num_batched_tokens or LARGE_GPU_STEP_TOKENS
    for index in range(settings.tensor_parallel_size):
        group = NoCollectives(index, settings.tensor_parallel_size)  # Its size decides the sublayers' Output.
        model, build = assemble(settings, spec, index, group, ops, platform, meta, Inventory(None, spec.quantization))
        warm_up(Runner(model, build, settings, settings.block_size, step_tokens))
    return sorted({shape.table_key: shape for op, shape in dispatcher.choices if op is MATMUL}.values())


class NoCollectives(Group):
    """One rank of a gang, run alone. Its own shard stands in for every all-reduce and all-gather."""

    def all_reduce(
        self, x: Tensor, residual: Tensor | None, norm: Norm | None
    ) -> tuple[Tensor, Tensor | None, Norm | None]:
        return x, residual, norm

    def gather_columns(self, x: Tensor, widths: list[int]) -> Tensor:
        return torch.cat([x[:, :width] for width in widths], 1) if self.size > 1 else x


class _Recorder(Launcher):
    def _run(self, kernel: Any, grid: tuple[int, ...], args: tuple[Any, ...], options: dict[str, Any]) -> None:
        """Launch nothing: only the shapes are wanted."""

    def launch_cuda(self, kernel: Any, *args: Any) -> None:
        pass


@cache
def _launcher() -> Launcher:
    device = torch.device("cuda", 0)
    return Launcher(Dispatcher(describe_device(device), device=device), device)


def _compile(matmul: Matmul) -> None:
    search.compile_candidates(_launcher(), matmul, search.candidates(matmul, _launcher().dispatcher))
