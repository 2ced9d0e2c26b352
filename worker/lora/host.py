"""The adapters in a rank's host memory, each laid out as a slot is. They load beside the steps."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from shardline.checkpoint.headers import ADAPTER_CONFIG, ADAPTER_WEIGHTS, StoredTensor
from shardline.checkpoint.peft import PeftAdapter, adapter_digest
from shardline.errors import ConfigError
from shardline.models.lora import Adaptable, Factors, Target, sources
from shardline.models.spec import ModelSpec
from shardline.system.files import reading
from shardline.v1.worker_pb2 import AdapterLoaded, LoadAdapter

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64}


class SlotLayout:
    """A slot has a row for each rank, with that rank of every A and B. So an adapter of any rank is one copy."""

    def __init__(self, targets: list[Target]) -> None:
        self.targets = targets
        self._widths = [width for target in targets for width in target.padded_widths]
        self.width = sum(self._widths)

    def views(self, memory: Tensor) -> list[tuple[Tensor, Tensor]]:
        """memory: [..., width]. Each target's A, [..., experts, segments, inputs], and B, [..., experts, outputs]."""
        runs, outer = memory.split_with_sizes(self._widths, -1), memory.shape[:-1]
        return [
            (
                a[..., : target.widths[0]].view(*outer, len(target.matrices), len(target.segments), target.inputs),
                b[..., : target.widths[1]].view(*outer, len(target.matrices), target.edges[-1]),
            )
            for target, a, b in zip(self.targets, runs[::2], runs[1::2], strict=True)
        ]


class HostAdapters:
    def __init__(self, spec: ModelSpec, layout: SlotLayout, dtype: torch.dtype, device: torch.device) -> None:
        self._spec, self._layout, self._dtype, self._device = spec, layout, dtype, device
        self._loader = ThreadPoolExecutor(1)
        self._held: dict[bytes, Future[Tensor]] = {}

    def __getitem__(self, digest: bytes) -> Tensor:
        """[its largest rank, the layout's width]"""
        return self._held[digest].result()

    def load(self, order: LoadAdapter, reply: Callable[[AdapterLoaded], None]) -> None:
        """Returns at once, and replies from another thread."""
        self._held = {digest: self._held[digest] for digest in order.kept_digests if digest in self._held}
        self._held[order.digest] = loading = self._loader.submit(self._read, order)
        loading.add_done_callback(lambda done: reply(AdapterLoaded(digest=order.digest, error=_reason(done))))

    @cached_property
    def _adaptable(self) -> Adaptable:
        return Adaptable(self._spec)

    def _read(self, order: LoadAdapter) -> Tensor:
        adapter = PeftAdapter(folder := _find_folder(order))
        # Not mapped: a trainer may overwrite the file meanwhile.
        with reading(folder):
            content = np.fromfile(folder / ADAPTER_WEIGHTS, np.uint8).data
        if adapter_digest(folder, content) != order.digest:
            raise ConfigError(f"The files in {folder} are not those that the coordinator read. Load the adapter again.")
        matched = self._adaptable.match(adapter)
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)  # A new thread starts on GPU 0, and pinning would open a context there.
        shape = max(factors.rank for factors in matched.values()), self._layout.width
        packed = torch.zeros(shape, dtype=self._dtype, pin_memory=self._device.type == "cuda")
        for target, (a, b) in zip(self._layout.targets, self._layout.views(packed), strict=True):
            _fill(target, a, b, matched, content)
        if packed.numel() and not all(end.isfinite() for end in packed.aminmax()):
            raise ConfigError(f"The adapter in {folder} has values that are NaN or infinite in {self._dtype}.")
        return packed


def _fill(target: Target, a: Tensor, b: Tensor, matched: dict[str, Factors], content: memoryview) -> None:
    def stored(tensor: StoredTensor) -> Tensor:
        data = content[tensor.span.start : tensor.span.stop]
        return torch.frombuffer(data, dtype=_DTYPES[tensor.dtype]).view(tensor.shape)

    segments = [segment for segment, count in enumerate(target.segments) for _ in range(count)]
    for index, parts in enumerate(target.matrices.values()):
        outputs = b[:, index].split_with_sizes([len(part.rows) for part in parts], 1)
        for position, part in enumerate(parts):
            if source := next((each for each in sources(part, position) if each.module in matched), None):
                factors, rows, columns = matched[source.module], source.rows, part.columns
                rank, experts = factors.rank, factors.a.shape[0] // factors.rank
                own_a = stored(factors.a)[source.expert * rank :][:rank, columns.start : columns.stop]
                own_b = stored(factors.b)[rows.start : rows.stop : rows.step, source.expert :: experts]
                a[:rank, index, segments[position]] = own_a
                outputs[position][:rank] = own_b.T.float() * factors.scale


def _find_folder(order: LoadAdapter) -> Path:
    if order.commit:
        from shardline.checkpoint import hub  # Only now: importing the Hub's client takes a third of a second.

        return hub.fetch_adapter(order.source, order.commit)
    if not Path(order.source, ADAPTER_CONFIG).exists():
        raise ConfigError(f"A worker's machine has no adapter in {order.source}. Mount it there, or use a Hub name.")
    return Path(order.source)


def _reason(loading: "Future[Tensor]") -> str:
    error = loading.exception()
    return "" if error is None else str(error) or type(error).__name__
