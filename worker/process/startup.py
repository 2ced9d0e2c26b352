"""From settings to a runner that is ready for steps."""

import socket
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from shardline.checkpoint.inventory import Inventory
from shardline.config.settings import Settings
from shardline.kernels.dispatch import Dispatcher
from shardline.kernels.ops import Ops
from shardline.kernels.tuning.tables import load_tables
from shardline.models import defaults
from shardline.models.context_parallel import cache_ranks
from shardline.models.costs import tower_working_bytes
from shardline.models.draft import with_draft
from shardline.models.families import spec_for, with_tower
from shardline.models.offload import Offload
from shardline.system.host_memory import HostBudget
from shardline.v1.worker_pb2 import Loaded
from shardline.worker.assembly import assemble
from shardline.worker.collectives import Group
from shardline.worker.collectives.group import blaming_peers
from shardline.worker.collectives.progress import GpuProgress
from shardline.worker.device import check_triton_toolchain, claim_device, describe_device, usable_cores
from shardline.worker.layers.context import BuildContext
from shardline.worker.layers.decoder import Decoder
from shardline.worker.loading.weights import Weights
from shardline.worker.process.agreement import RankConfig, agree
from shardline.worker.process.offloading import find_offloading
from shardline.worker.step import warmup
from shardline.worker.step.memory import Memory, explaining_out_of_memory
from shardline.worker.step.runner import Runner

if TYPE_CHECKING:
    from shardline.kernels.runtime.launcher import Launcher
    from shardline.worker.step.pipeline import PipelineStage


class Startup:
    """Call `load`, then `finish` with the pool size that all ranks can hold."""

    def __init__(self, settings: Settings, folder: Path, rank: int, slot: int, slots: int) -> None:
        """`rank` is its place in the gang, and `slot` among this host's ranks."""
        self._settings, self._folder, self._slots = settings, folder, slots
        self._spec = spec = with_draft(with_tower(spec_for(folder, settings), folder, settings), settings)
        self._context = defaults.context_length(settings, spec)
        with explaining_out_of_memory():  # A full GPU has no room even for a context.
            self.device = claim_device(settings.device, slot, slots)
            self._memory = Memory(self.device, settings, slots)
        self._platform = describe_device(self.device)
        self._dtype = defaults.model_dtype(settings, spec, self._platform)
        table = load_tables(self._platform)
        self._dispatcher = Dispatcher(self._platform, table, self.device, settings.kernels == "reference")
        self._launcher: Launcher | None = None
        if not self._dispatcher.reference_reason:
            check_triton_toolchain()
            from shardline.kernels.runtime import launcher  # Not before it is needed: it loads Triton.

            few_tokens = defaults.gemv_tokens(spec, settings.tensor_parallel_size)
            self._launcher = launcher.Launcher(self._dispatcher, self.device, few_tokens)
        self._ops, self._graphs = Ops(self._launcher), False
        self.group = Group(rank % settings.tensor_parallel_size, settings.tensor_parallel_size)  # Of its stage.
        self.gang = self.group if settings.pipeline_parallel_size == 1 else Group(rank, settings.gang_size)
        self.sends_tokens = rank == settings.gang_size - self.group.size
        self.stage: PipelineStage | None = None
        gpu_bytes = torch.cuda.get_device_properties(self.device).total_memory if self.device.type == "cuda" else None
        self._step_tokens = settings.max_num_batched_tokens or defaults.default_step_tokens(gpu_bytes)
        self.host_budget = HostBudget(slots)
        sizes = (gpu_bytes, self._memory.allowance)
        self._offloading = find_offloading(settings, spec, self._platform, *sizes, rank, self.host_budget)
        if self._offloading and gpu_bytes:
            self._step_tokens = self._offloading.step_tokens
        if spec.tower and spec.tower.bidirectional:  # A step must hold a whole image.
            self._step_tokens = max(self._step_tokens, spec.tower.most_tokens)
        self._cache_ranks = split = cache_ranks(settings, spec)
        self._graph_tokens = defaults.largest_graph_tokens(spec, self.group.size, self._platform, split > 1)
        if self.device.type == "cuda":
            torch.cuda.set_stream(torch.cuda.Stream())  # type: ignore[no-untyped-call]  # Graphs need their own.
            self.group.gpu_progress = GpuProgress(self.device)

    def connect(self, rendezvous: str, listener: socket.socket | None) -> Group:
        group, gang, card = self.group, self.gang, self._platform
        if gang.size == 1:
            return group
        own = RankConfig(
            card.name, card.vendor, self._dtype, bool(self._launcher), self._step_tokens, self._graph_tokens
        )
        with blaming_peers():
            gang.open_store(rendezvous, listener, self.device, self._spec.hidden, self._dtype)
            self._step_tokens, self._graph_tokens = agree([RankConfig(*each) for each in gang.exchange(own)])
            stage, stages = gang.rank // group.size, gang.size // group.size
            links = gang.prepare_links() if stages > 1 else None
            if links and group.size > 1:
                group.open_store(rendezvous, None, self.device, self._spec.hidden, self._dtype, f"stage {stage}/")
            if group.size > 1:
                group.choose_collectives(self._launcher, self._settings.disable_custom_all_reduce)
            if links:
                from shardline.worker.collectives.ring import Ring

                self._ring = Ring(links, stage, stages, group.rank, self.device)
        return group

    def load(self, on_progress: Callable[[int, int], None]) -> Loaded:
        settings = self._settings
        inventory = Inventory(None if settings.load_format == "dummy" else self._folder, self._spec.quantization)
        offload = self._offloading.choose(inventory) if self._offloading else Offload()
        if offload.pools and self.group.gpu_progress:
            self.group.gpu_progress.offload = offload
        # Sized on the meta device first, so that a model that cannot fit says so before taking any memory.
        weight_bytes = self._build(torch.device("meta"), inventory)[1].weights.bytes - offload.saved_bytes
        self._memory.check_weights_fit(weight_bytes)
        with explaining_out_of_memory():
            model, build = self._build(self.device, inventory, offload)
            self.expert_pools = build.expert_pools
            self._fill(build.weights, on_progress)
            cores = max(1, usable_cores() // self._slots)
            self.runner = Runner(model, build, settings, self._context, self._step_tokens, cores, self._graph_tokens)
            if self.runner.adapters and self.device.type == "cuda":
                fix = "Lower --max-cpu-loras or --max-lora-rank."
                self.host_budget.take(self.runner.adapters.most_host_bytes, "The LoRA adapters", fix)
            if self.gang is not self.group:
                from shardline.worker.step import pipeline

                self.stage = pipeline.PipelineStage(self.runner, model, build, self._ring)
            if self.device.type == "cuda":
                torch.cuda.synchronize()  # The readers copied on other streams.
            if self._launcher:
                with self._launcher.compiling(cores), self._memory.sizing_scratch():
                    warmup.warm_up(self.runner)
                self._agree_on_graphs()
            block_bytes, groups = self.runner.pool.block_bytes, self.runner.pool.layout.groups
            one_context = groups.blocks_for(self._context, settings.block_size) * block_bytes
            warm_ups = [self._warm_up_eagerly, *[lambda: warmup.warm_up_graphs(self.runner)] * self._graphs]
            pool = self._memory.pool_bytes(warm_ups, weight_bytes, one_context)
        if self.device.type == "cuda":
            sizes = (self._step_tokens, self._context, self._dtype)
            pool = max(0, pool - tower_working_bytes(self._spec, build.shard, *sizes))
        return Loaded(
            capacity_blocks=min(pool // max(1, block_bytes), (2**31 - 1) // settings.block_size),  # Slots are int32.
            block_bytes=block_bytes,
            weight_bytes=weight_bytes,
            device=self.device.type,
            device_name=self._platform.name,
            dtype=self._dtype,
            max_step_tokens=self._step_tokens,
            windows=groups.windows,
            state_blocks=groups.state_blocks,
            adapter_slots=settings.max_loras,
            host_adapters=settings.max_cpu_loras,
        )

    def finish(self, blocks: int) -> str:
        """Allocate the pool and capture the graphs. Returns a line for the log."""
        with explaining_out_of_memory():
            self.runner.allocate_cache(blocks)
            graphs = f"{warmup.capture_graphs(self.runner)} CUDA graphs" if self._graphs else "no graphs"
            self._memory.lay_out_scratch()
        summary = f"{self._dispatcher.describe()}; {graphs}{' (--enforce-eager)' * self._settings.enforce_eager}"
        summary += f"\nThe MLA cache is split by position across {self._cache_ranks} ranks." * (self._cache_ranks > 1)
        pools = self.expert_pools
        return f"{summary}\n{pools.offload.describe(pools.link_bytes_per_second)}" if pools else summary

    def _fill(self, weights: Weights, on_progress: Callable[[int, int], None]) -> None:
        if self._settings.load_format == "dummy":
            weights.fill_randomly(self.group.rank)
        else:
            weights.load(on_progress)

    def _agree_on_graphs(self) -> None:
        """Graphs pad their steps, so all ranks must have them or none."""
        with blaming_peers():
            graphable = all(self.group.exchange(self._dispatcher.graphable))
        self._graphs = defaults.captures_graphs(self._settings, graphable)

    def _warm_up_eagerly(self) -> None:
        self._memory.lay_out_scratch()
        warmup.warm_up(self.runner)

    def _build(
        self, device: torch.device, inventory: Inventory, offload: Offload | None = None
    ) -> tuple[Decoder, BuildContext]:
        rank = (self.gang.rank, self.group, self._ops)
        return assemble(self._settings, self._spec, *rank, self._platform, device, inventory, offload)
