"""A format is a local addition. This one is packed, transposed, in two tensors, and used by only some modules."""

import math
import re
import shutil
from dataclasses import dataclass
from typing import NamedTuple

import torch

from shardline.checkpoint import quantization
from shardline.checkpoint.formats import Encoding, Format
from shardline.kernels.formats import DenseMatrix
from shardline.models.families import load_model_spec
from shardline.worker.loading import weights
from shardline.worker.loading.formats import QuantisedLoader
from tests.checkpoints import edit_config, edit_tensors, save_random_checkpoint
from tests.models.test_costs import assert_as_the_worker
from tests.worker.threaded_gang import assert_shardings_match

QUANTISED = re.compile(r"(lm_head|[qo]_proj|experts\.\d+\.\w+)\.weight")  # Q, but not the K and V that it joins.


class Packing(NamedTuple):
    bytes: int
    format: str = "nibbles"


@dataclass(frozen=True)
class Nibbles(Format):
    name, description, methods, group_kind = "nibbles", "nibbles", ("nibbles",), ("nibble", 4)
    weight_bytes, fp8_inputs, shard_unit = 0.5, False, 2
    read = read_groups = classmethod(lambda cls, config: cls())

    def assume(self, part, quantisable):
        return Encoding(self, None, {}) if QUANTISED.search(part.name) else None

    def recognises(self, stored, part):
        return part.sibling("codes") in stored

    def claim(self, inventory, part):
        outputs, inputs = part.shape
        inventory.claim(part.sibling("codes"), (inputs // 2, outputs), dtypes=("U8",))
        inventory.claim(part.sibling("steps"), (outputs,))
        return Encoding(self, None, {role: part.sibling(role) for role in ("codes", "steps")})

    def pack(self, matrix):
        return Packing(4 * math.prod(matrix.linear.shape) + 1)  # The odd byte shows who was asked.


class NibbleLoader(QuantisedLoader):
    def __init__(self, storage, encoded, packing):
        self.matrix, self._held = DenseMatrix(torch.empty(encoded.linear.shape, device=storage.device)), encoded.held
        self.bytes = self.matrix.values.nbytes + 1

    def load(self, reader):
        self._parts = [self.dequantise(reader, *each, None) for each in self._held]
        return []

    def finish_loading(self):
        self.matrix.values.flatten(0, -2).copy_(torch.cat(self._parts))

    def fill_randomly(self, noise, deviation):
        noise.fill(self.matrix.values, deviation)

    @staticmethod
    def dequantise(reader, part, encoding, device):
        pairs = range(part.columns.start // 2, part.columns.stop // 2)
        codes = reader.slice(encoding.tensors["codes"], pairs, part.rows).tensor().T
        steps = reader.slice(encoding.tensors["steps"], part.rows).tensor()
        return (torch.stack([codes & 15, codes >> 4], 2).flatten(1) - 8.0) * steps[:, None]


def test_a_format_needs_only_its_two_classes(tmp_path, monkeypatch):
    plain, packed, stored = save_random_checkpoint(tmp_path / "plain", "glm4_moe"), tmp_path / "packed", {}

    def round_weights(tensors):
        for name in filter(QUANTISED.search, list(tensors)):
            steps = tensors[name].abs().amax(1, keepdim=True) / 7
            codes = ((tensors[name] / steps).round() + 8).to(torch.uint8)
            tensors[name] = (codes - 8.0) * steps
            stored[name.replace("weight", "codes")] = (codes[:, ::2] | codes[:, 1::2] << 4).T.contiguous()
            stored[name.replace("weight", "steps")] = steps[:, 0]

    def swap(tensors):
        for name in filter(QUANTISED.search, list(tensors)):
            del tensors[name]
        tensors.update(stored)

    edit_tensors(plain, round_weights)
    edit_tensors(shutil.copytree(plain, packed), swap)
    edit_config(packed, quantization_config={"quant_method": "nibbles"})
    monkeypatch.setattr(quantization, "FORMATS", (*quantization.FORMATS, Nibbles))
    monkeypatch.setitem(weights._LOADERS, "nibbles", NibbleLoader)
    assert_shardings_match(packed, plain, [(1, None), (3, None), (2, "linear")])
    assert_as_the_worker(load_model_spec(packed, {}), packed, tensor_parallel_size=3)
