"""A step's images: run the tower on the new ones, keep its outputs, and lay them out for the text model."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from shardline.kernels.layouts import Batch, ImageInputs
from shardline.models.towers import Size
from shardline.v1.worker_pb2 import Images, NewImage, PromptRun
from shardline.worker.layers.context import BuildContext
from shardline.worker.layers.towers import ImageEncoder
from shardline.worker.layers.towers.vit import Patches, in_token_order


class ImageEmbeddings:
    """The coordinator decides what is kept. A step with images runs eagerly."""

    def __init__(self, build: BuildContext, encoder: ImageEncoder | None) -> None:
        """Only the first pipeline stage has the `encoder`. The others need the images' places alone."""
        assert build.spec.tower is not None
        self._tower, self._encoder = build.spec.tower, encoder
        self._device, self._dtype = build.weights.device, build.weights.dtype
        self._scales, self._offsets = (
            torch.tensor(each, device=self._device)[:, None, None] for each in (self._tower.scales, self._tower.offsets)
        )
        self._outputs: dict[int, Tensor] = {}  # By id.
        self._mrope: tuple[Tensor, Tensor] | None = None  # RoPE's table, and each frequency's axis.
        if rope := build.spec.mrope:
            self._mrope = build.rope(rope).cos_sin, torch.tensor(rope.mrope_axes, device=self._device)

    def blank_step(self) -> Images:
        """For warm-up: the first token of an image."""
        height, width = self._tower.tiling(1, 1).frame
        image = NewImage(id=1, height=height, width=width, pixels=bytes(height * width * 3))
        return Images(new_images=[image], runs=[PromptRun(image=1, count=1, columns=1, starts_chunk=True)])

    def run(self, images: Images) -> Callable[[Batch], Batch]:
        """Returns what adds the images to the step's batch."""
        if self._encoder:
            self._outputs = {id: self._outputs[id] for id in images.kept}
        if self._encoder and (new := images.new_images):
            tokens = [math.prod(self._tower.grid((image.height, image.width))) for image in new]
            for image, output in zip(new, self._encoder(self._patches(new)).split_with_sizes(tokens), strict=True):
                self._outputs[image.id] = output.clone() if len(new) > 1 else output  # A view would keep all of them.
        inputs = self._lay_out([run for run in images.runs if run.image])
        if self._mrope is None:
            return lambda batch: batch._replace(images=inputs)
        places = self._upload(np.concatenate([self._mrope_places(run) for run in images.runs], 1))
        return lambda batch: self._with_mrope(batch, inputs, places)

    def _patches(self, images: Sequence[NewImage]) -> Patches:
        """Pixels cross to the device as bytes, and are cut and normalised there."""
        side, merge = self._tower.patch, self._tower.merge
        grids: list[Size] = [(image.height // side, image.width // side) for image in images]
        frames = []
        for image, (rows, columns) in zip(images, grids, strict=True):
            pixels = self._upload(np.frombuffer(image.pixels, np.uint8)).view(image.height, image.width, 3)
            grid = pixels[: rows * side, : columns * side].reshape(rows, side, columns, side, 3).permute(0, 2, 4, 1, 3)
            frames.append(in_token_order(grid, merge))
        values = torch.addcmul(self._offsets, torch.cat(frames).float(), self._scales).to(self._dtype)
        places = [in_token_order(torch.from_numpy(np.indices(grid)).permute(1, 2, 0), merge) for grid in grids]
        starts = np.cumsum([0, *map(len, frames)], dtype=np.int32)
        return Patches(values, self._upload(np.concatenate(places)), self._upload(starts), grids)

    def _lay_out(self, runs: Sequence[PromptRun]) -> ImageInputs:
        own, ahead, spans = [], [], None
        for run in runs if self._encoder else ():
            output, end = self._outputs[run.image], run.skipped + run.count
            own.append((run.first, output[run.skipped : end]))
            # A run that starts its chunk follows another row's token.
            ahead.append((run.first - 1 + run.starts_chunk, output[run.skipped + run.starts_chunk : end + 1, 0]))
        if runs and self._tower.bidirectional:
            spans = self._upload(np.array([(run.row, run.first, run.position, run.count) for run in runs], np.int32))
        return ImageInputs(own, ahead, spans, max((run.count for run in runs), default=0))

    def _mrope_places(self, run: PromptRun) -> np.ndarray:
        """[4, count]: the tokens of the step, and their positions in time, rows and columns."""
        index = np.arange(run.count)
        axes = (index,) * 3
        if run.image:
            axes = (0 * index, *np.divmod(run.skipped + index, run.columns))
        return np.stack([run.first + index, *(run.rope_position + axis for axis in axes)])

    def _with_mrope(self, batch: Batch, inputs: ImageInputs, places: Tensor) -> Batch:
        """RoPE's kernel knows one position a token, so the step gets a table of its own with a row for each token."""
        assert self._mrope is not None and batch.rope_positions is not None
        table, axes = self._mrope
        positions = batch.rope_positions.long().repeat(3, 1).index_copy_(1, places[0], places[1:])
        cos_sin = table.gather(0, positions.index_select(0, axes).T[:, None].expand(-1, 2, -1)).contiguous()
        own_rows = torch.arange(len(cos_sin), dtype=torch.int32, device=self._device)
        return batch._replace(images=inputs._replace(cos_sin=cos_sin), rope_positions=own_rows)

    def _upload(self, array: np.ndarray) -> Tensor:
        """Through pinned memory, so that the host does not wait for the steps already queued."""
        host = torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), pin_memory=self._device.type == "cuda")
        host.numpy()[:] = array
        return host.to(self._device, non_blocking=True)
