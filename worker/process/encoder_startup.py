"""An encoder's start-up. It has no KV cache to size."""

import socket
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from shardline.checkpoint.inventory import Inventory
from shardline.models import defaults
from shardline.models.spec import ModelSpec
from shardline.v1.worker_pb2 import Loaded
from shardline.worker.collectives import Group
from shardline.worker.device import usable_cores
from shardline.worker.layers.encoder import EncoderModel
from shardline.worker.loading.weights import Weights
from shardline.worker.process.startup import Startup
from shardline.worker.step.encoder_runner import EncoderRunner
from shardline.worker.step.memory import explaining_out_of_memory


def startup_for(spec: ModelSpec) -> type[Startup]:
    return EncoderStartup if spec.encoder else Startup


class EncoderStartup(Startup):
    runner: Any  # An EncoderRunner, which gets no message but steps.

    def connect(self, rendezvous: str, listener: socket.socket | None) -> Group:
        self._settings = replace(self._settings, disable_custom_all_reduce=True)  # Ours ends in an RMSNorm.
        return super().connect(rendezvous, listener)

    def load(self, on_progress: Callable[[int, int], None]) -> Loaded:
        settings, step_tokens = self._settings, max(self._step_tokens, self._context)
        inventory = Inventory(None if settings.load_format == "dummy" else self._folder)
        self._memory.check_weights_fit(self._build_encoder(torch.device("meta"), inventory)[1].bytes)
        with explaining_out_of_memory():
            model, weights = self._build_encoder(self.device, inventory)
            self._fill(weights, on_progress)
            self.runner = EncoderRunner(model, self._spec, settings.max_num_seqs, step_tokens, self.device)
            if self.device.type == "cuda":
                torch.cuda.synchronize()  # The readers copied on other streams.
            if self._launcher:
                with self._launcher.compiling(max(1, usable_cores() // self._slots)):
                    self.runner.warm_up()
                self.runner.warm_up()
                self._agree_on_graphs()
        return Loaded(
            capacity_blocks=defaults.encoder_blocks(settings, self._spec),
            weight_bytes=weights.bytes,
            device=self.device.type,
            device_name=self._platform.name,
            dtype=self._dtype,
            max_step_tokens=step_tokens,
            windows=[0],
        )

    def finish(self, blocks: int) -> str:
        with explaining_out_of_memory():
            graphs = f"{self.runner.capture_graphs()} CUDA graphs" if self._graphs else "no graphs"
        return f"{self._dispatcher.describe()}; {graphs}"

    def _build_encoder(self, device: torch.device, inventory: Inventory) -> tuple[EncoderModel, Weights]:
        weights = Weights(device, getattr(torch, self._dtype), inventory)
        shard = self._spec.shards(self.group.size)[self.group.rank]
        return EncoderModel(self._spec, shard, self.group, self._ops, weights), weights
