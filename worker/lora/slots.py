"""The adapters' slots on the device, and which slot each token of a step takes."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from shardline.checkpoint.tensors import Linear
from shardline.config.settings import Settings
from shardline.kernels.lora_layouts import UNGROUPED_TOKENS, Lora, LoraBatch, LoraRows, MoeLoras
from shardline.models.lora import find_targets, module_of, slot_ranks
from shardline.v1.worker_pb2 import Step
from shardline.worker.layers.context import BuildContext
from shardline.worker.lora.host import HostAdapters, SlotLayout
from shardline.worker.step.row_state import Ints


class AdapterSlots:
    def __init__(self, build: BuildContext, settings: Settings, tokens: int, upload: Callable[[Ints], Tensor]) -> None:
        """Call it once the model is built, with settings that the coordinator has completed."""
        assert settings.max_loras and settings.max_cpu_loras and settings.max_lora_rank
        weights, wanted, sublayers = build.weights, frozenset(settings.lora_target_modules), []
        for tensors, held in weights.declared:
            names = (each.matrices[0][0].name for each in tensors.values() if isinstance(each, Linear))
            module = module_of(next(names, ""))
            if module and int(module.partition(".")[0]) < len(build.spec.layers):  # Drafts are the base model's.
                sublayers.append((tensors, held, find_targets(tensors, wanted)))
        assert len(sublayers) == 2 * len(build.shard.stage.indices(len(build.spec.layers))), "a layer has no slots"
        layout = SlotLayout([target for _, _, targets in sublayers for target in targets.values()])
        self.host = HostAdapters(build.spec, layout, weights.dtype, weights.device)
        shape = settings.max_loras, slot_ranks(settings.max_lora_rank), layout.width
        self._memory = torch.empty(shape, dtype=weights.dtype, device=weights.device)
        # torch rounds pinned memory up to a power of two.
        self.most_host_bytes = settings.max_cpu_loras << (self._memory[0].nbytes - 1).bit_length()
        self._ranks = torch.zeros(settings.max_loras, dtype=torch.int32, device=weights.device)
        self._digests = [b""] * settings.max_loras
        self._row_slots = np.full(settings.max_num_seqs, -1, np.int32)
        self._token_slots = self._ranks.new_full((tokens,), -1)
        self._listed, self._upload = b"", upload
        self._loras: dict[int, Lora] = {}
        self._moes: dict[int, MoeLoras] = {}
        views = iter(layout.views(self._memory))
        for tensors, held, targets in sublayers:
            loras = {role: Lora(*next(views), self._ranks, target.edges) for role, target in targets.items()}
            if "router" in tensors and loras.keys() & {"router", "down"}:
                stack = tensors["down"]
                assert isinstance(stack, Linear)
                groups = self._groups(len(stack.held or ()), list(targets["down"].matrices) if "down" in loras else [])
                routed = (loras.pop(role, None) for role in ("router", "gate_up", "down"))
                self._moes[held["router"].data_ptr()] = MoeLoras(next(routed), next(routed), next(routed), groups)
            self._loras |= {held[role].values.data_ptr(): lora for role, lora in loras.items()}

    def apply(self, step: Step, rows: Ints, counts: Ints) -> bool:
        """`counts` are the tokens that each entry has in a pass. Returns whether any has an adapter."""
        for new in step.new_rows:
            self._row_slots[new.row] = new.adapter_slot if new.adapter_digest else -1
            if new.adapter_digest not in (b"", self._digests[slot := new.adapter_slot]):
                packed, self._digests[slot] = self.host[new.adapter_digest], new.adapter_digest
                self._memory[slot, : len(packed)].copy_(packed, non_blocking=True)
                self._ranks[slot].fill_(len(packed))
        if (slots := self._row_slots[rows]).max() < 0:
            return False
        if (listed := (slots := slots.repeat(counts)).tobytes()) != self._listed:
            padding, self._listed = (0, len(self._token_slots) - len(slots)), listed
            self._token_slots.copy_(self._upload(np.pad(slots, padding, constant_values=-1)))
        return True

    def batch(self, tokens: int) -> LoraBatch:
        slots = self._token_slots[:tokens]
        rows = LoraRows.tiled(slots, len(self._ranks)) if tokens > UNGROUPED_TOKENS else LoraRows(slots)
        return LoraBatch(slots, rows, self._loras, self._moes)

    def _groups(self, places: int, adapted: list[int]) -> Tensor:
        """MoeLoras.groups, for a stack of which only some places may have adapters."""
        groups = np.full((len(self._ranks) + 1, places + 1), -1, np.int32)
        groups[:-1, adapted] = np.arange(len(self._ranks) * len(adapted)).reshape(len(self._ranks), len(adapted))
        return self._upload(groups)
