"""Seeded random traffic with images, on a fake worker that checks every chunk's runs and every block that it reads."""

import random
from array import array
from collections import Counter, deque

import pytest

from shardline.config.cache_groups import CacheGroups
from shardline.contracts.sampling import Sampling
from shardline.coordinator.engine.interface import Image
from shardline.coordinator.scheduling.request import Request
from shardline.coordinator.scheduling.scheduler import Limits, Scheduler
from shardline.models.towers import EncoderLimits
from tests.coordinator.fake_worker import expected_output
from tests.coordinator.grouped_worker import GroupedWorker
from tests.serving import full

CONTEXT, LARGEST, PAD = 64, 12, 7
GROUPS = [CacheGroups(), CacheGroups((0,), 2), CacheGroups((0, 5, 5)), CacheGroups((9,))]


def random_request(rng, bidirectional):
    """Few texts and few images, so that prompts often differ only in an image."""
    prompt, images = [1] * rng.choice([1, 4, 9]), []
    for _ in range(rng.randint(0, 3)):
        tokens, content = rng.choice([3, LARGEST]), bytes([rng.randrange(2)])
        positions = tokens if bidirectional else 2
        images.append(Image(len(prompt), tokens, 1, positions, bidirectional, 1, 1, *[content * tokens] * 2))
        prompt += [PAD] * tokens + [2] * rng.choice([1, 2])
    request = Request(prompt, Sampling(rng.randint(1, CONTEXT - len(prompt)), 0), client=rng.randrange(2))
    request.is_streamed = rng.random() < 0.5
    request.set_images(tuple(images))
    return request


def embedded(request):
    """Its tokens, with those of images told apart by their pixels."""
    tokens = list(request.tokens)
    for image in request.images:
        tokens[image.start : image.end] = [100 + pixel for pixel in image.pixels]
    return tokens


def rope_position(request, position):
    """That of an image's first token stands for all of its own."""
    earlier = sum(image.tokens - image.positions for image in request.images if image.end <= position)
    return next((each.start for each in request.images if each.start <= position < each.end), position) - earlier


class Worker(GroupedWorker):
    def __init__(self, limits):
        super().__init__(limits)
        self.limits, self.outputs, self.requests = limits.tower, {}, {}

    def check_images(self, step, running):
        for new in step.new_rows:
            self.requests[new.row] = request = next(each for each in running if each.row == new.row)
            new.tokens = array("i", embedded(request)).tobytes()
        if step.HasField("images"):
            new = {image.id: image.pixels for image in step.images.new_images}
            self.outputs = {id: self.outputs[id] for id in step.images.kept} | new
            assert len(new) <= 1 or sum(map(len, new.values())) <= self.limits.step_tokens
            assert len(self.outputs) <= 1 or sum(map(len, self.outputs.values())) <= self.limits.cache_tokens
        runs = {run.first + at: (run, at) for run in step.images.runs for at in range(run.count)}
        starts, first = {new.row: new.computed for new in step.new_rows}, 0
        for row, count in zip(array("i", step.rows), array("i", step.token_counts) or [1] * 99, strict=False):
            request, start = self.requests[row], starts[row] if row in starts else self._rows[row].computed
            assert not any(each.bidirectional and each.start < start + count < each.end for each in request.images)
            for position in range(start, min(start + count, request.prompt_length)):
                run, at = runs.get(first + position - start, (None, 0))
                seen = (
                    100 + self.outputs[run.image][run.skipped + at] if run and run.image else request.tokens[position]
                )
                turned = run.rope_position + at * (not run.image) if run else position + request.rope_shift
                assert (seen, turned) == (embedded(request)[position], rope_position(request, position))
            first += count


def simulate(seed):
    rng, groups = random.Random(seed), GROUPS[seed % 4]
    bidirectional = any(groups.windows)
    widened = groups._replace(windows=tuple(window and window + LARGEST for window in groups.windows))
    blocks = widened.blocks_for(CONTEXT, 4) * rng.choice([1, 1, 2, 6])
    tower = EncoderLimits(rng.choice([4, 20]), rng.choice([6, 30, 200]))
    limits = Limits(blocks, 4, rng.choice([2, 8]), rng.choice([LARGEST, 17, 100]), groups=groups, tower=tower)
    scheduler, worker, results = Scheduler(limits), Worker(limits), deque()
    requests = [random_request(rng, bidirectional) for _ in range(20)]
    waiting = list(requests)
    while not all(request.ended for request in requests):
        if waiting and rng.random() < 0.4:
            scheduler.add(waiting.pop())
        if step := scheduler.plan():
            worker.check_images(step, scheduler._running)
            results.append(worker.run(step))
        assert results or not (scheduler.running or scheduler.waiting), "requests are waiting, yet nothing runs"
        scheduler.check()
        if results and (not step or rng.random() < 0.5):
            scheduler.record(results.popleft())
    for request in requests:
        prompt = embedded(request)[: request.prompt_length]
        assert list(request.tokens[len(prompt) :]) == expected_output(prompt, request.sampling)
    return Counter(preemptions=scheduler.stats().preemptions, hits=scheduler.stats().prefix_hit_tokens)


@pytest.mark.parametrize("seeds", [range(8), full(range(8, 80))], ids=str)
def test_every_request_ends_having_seen_its_own_images(seeds):
    seen = Counter()
    for seed in seeds:
        try:
            seen += simulate(seed)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    assert set(seen) == {"preemptions", "hits"}
