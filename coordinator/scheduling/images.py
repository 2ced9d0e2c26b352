"""Images in steps: which the tower encodes, which of its outputs the workers keep, and where they go in a chunk."""

from collections import OrderedDict
from collections.abc import Iterator
from itertools import count

from shardline.coordinator.engine.interface import Image
from shardline.coordinator.scheduling.messages import StepPlan
from shardline.coordinator.scheduling.request import Request
from shardline.models.towers import EncoderLimits
from shardline.v1.worker_pb2 import Images, PromptRun

_Key = tuple[bytes, bytes]


class EncoderCache:
    """Least recently used outputs go first. As with prefixes, only one client's requests with one salt share them."""

    def __init__(self, limits: EncoderLimits) -> None:
        self._limits, self._ids = limits, count(1)
        self._held: OrderedDict[_Key, tuple[int, int]] = OrderedDict()  # Each one's id and tokens.
        # Of the step that is being planned:
        self._serial = 0
        self._used: dict[_Key, int] = {}
        self._encoded_tokens = 0

    def fit(self, plan: StepPlan, request: Request, start: int, tokens: int, most: int) -> int:
        """How many tokens a chunk from `start` can have, as far as its images go.

        It may grow to `most`, so as not to end inside an image that attends in both directions.
        """
        if (cut := request.image_cut_at(start + tokens)) and cut.start <= start and cut.end - start <= most:
            tokens = cut.end - start
        if plan.serial != self._serial:
            self._serial, self._used, self._encoded_tokens = plan.serial, {}, 0
        used, encoded = dict(self._used), self._encoded_tokens
        for image in request.images_within(start, start + tokens):
            if (key := (request.root_key, image.digest)) in used:
                continue
            new = image.tokens * (key not in self._held)
            is_over_budget = encoded and new and encoded + new > self._limits.step_tokens
            if is_over_budget or (used and sum(used.values()) + image.tokens > self._limits.cache_tokens):
                return max(0, image.start - start)
            used[key], encoded = image.tokens, encoded + new
        return request.without_cut_image(start, tokens)

    def add(self, plan: StepPlan, request: Request, tokens: int) -> None:
        """For a chunk that `fit` has allowed, before it joins the plan."""
        for image, run in _runs(request, plan.token_count, tokens):
            plan.images = images = plan.images or Images()
            if image:
                run.image, run.columns = self._use(images, (request.root_key, image.digest), image), image.columns
            images.runs.append(run)
        if plan.images:
            excess = sum(size for _, size in self._held.values()) - self._limits.cache_tokens
            while excess > 0 and next(iter(self._held)) not in self._used:
                excess -= self._held.popitem(last=False)[1][1]
            new = {image.id for image in plan.images.new_images}
            plan.images.kept[:] = [id for id, _ in self._held.values() if id not in new]

    def _use(self, images: Images, key: _Key, image: Image) -> int:
        if key not in self._held:
            self._held[key] = (id := next(self._ids)), image.tokens
            self._encoded_tokens += image.tokens
            images.new_images.add(id=id, height=image.height, width=image.width, pixels=image.pixels)
        self._held.move_to_end(key)
        self._used[key] = image.tokens
        return self._held[key][0]


def _runs(request: Request, first: int, tokens: int) -> Iterator[tuple[Image | None, PromptRun]]:
    """The chunk's images, and its text whose RoPE positions are not those of the request's end."""
    start, stop = request.computed, request.computed + tokens

    def run(begin: int, end: int, rope_position: int, skipped: int = 0) -> PromptRun:
        return PromptRun(
            row=request.row, first=first + begin - start, position=begin, count=end - begin,
            rope_position=rope_position, skipped=skipped, starts_chunk=begin == start,
        )  # fmt: skip

    text_start = shift = 0
    for image in request.images:
        begin, end = max(start, text_start), min(stop, image.start)
        if begin < end and shift != request.rope_shift:
            yield None, run(begin, end, begin + shift)
        begin, end = max(start, image.start), min(stop, image.end)
        if begin < end:
            yield image, run(begin, end, image.start + shift, begin - image.start)
        text_start, shift = image.end, shift + image.positions - image.tokens
