"""Warm-up and CUDA graph capture. Both run on padding alone, so only before the first step."""

import numpy as np
import torch

from shardline.contracts.sampling import NO_TOKEN
from shardline.kernels.layouts import Prompts
from shardline.kernels.matmul.shapes import TOKEN_BUCKETS
from shardline.models.defaults import MOST_GRAPHED_FILTERS
from shardline.v1.worker_pb2 import Scoring
from shardline.worker.step.graphs import row_buckets, token_buckets
from shardline.worker.step.runner import ForwardShape, Runner, decode_shape
from shardline.worker.step.sampler import SCORED_AT_ONCE, SampleShape


def warm_up(runner: Runner) -> None:
    """Launch every kernel that a step can, largest step first."""
    if runner.pool.layout.groups.state_blocks:
        runner.copy_blocks(bytes(8))
    if runner.images:
        runner.add_images = runner.images.run(runner.images.blank_step())
        _forward(runner, ForwardShape(1, 1, 0))
        runner.add_images = None
    # Every bucket: a few tokens may take another all-reduce than many, and so other kernels after it.
    sizes, most = TOKEN_BUCKETS[::-1], runner.max_step_tokens
    for tokens in (most, *(size for size in sizes if size < most)):
        shape = ForwardShape(tokens, min(runner.max_entries, tokens), int(tokens > 1))
        if tokens == most > 1:  # The kernels for prompts are the same at every size.
            decodes = int(shape.entries > 1 and tokens > 2)
            for context in (runner.context, 0):
                _forward(runner, shape._replace(prompts=Prompts(decodes, decodes, tokens + context)))
        _forward(runner, shape, all_tokens=True)  # As for prompt logprobs: the last layer may be unlike the rest.
        for each in _sample_shapes(shape):
            runner.sample(each)
        if runner.pooler:
            continue
        padding = Scoring(next_tokens=np.full(min(tokens, SCORED_AT_ONCE), NO_TOKEN, np.int32).tobytes())
        runner.sampler.prompt_logprobs(runner.hidden.new_zeros(tokens, runner.hidden.shape[1]), [padding])
    # A draft model's matmuls meet every bucket too, whether it takes one token a row or all of them.
    counts = (8, *sizes, *(size // runner.width for size in sizes))
    for rows in sorted({min(count, runner.max_speculating) for count in counts} - {0}, reverse=True):
        _run_forwards(runner, shape := decode_shape(rows, runner.width))
        for each in _sample_shapes(shape):
            runner.sample(each)


def warm_up_graphs(runner: Runner) -> None:
    """Run the largest graph of each kind eagerly, in the order of capture, so that their memory can be measured."""
    rows, speculating = runner.max_entries, runner.max_speculating
    if rows > MOST_GRAPHED_FILTERS:
        runner.sample(SampleShape(rows, whole_vocabulary=False))
    runner.sample(SampleShape(min(rows, MOST_GRAPHED_FILTERS), whole_vocabulary=True))
    if speculating:
        runner.sample(SampleShape(speculating, True, runner.width))
    _forward(runner, runner.padded_chunks(runner.max_graph_tokens))
    _forward(runner, decode_shape(rows))
    if speculating:
        _run_forwards(runner, decode_shape(speculating, runner.width))


def capture_graphs(runner: Runner) -> int:
    """Returns how many. From now on the runner pads its steps to their shapes."""
    runner.row_buckets, runner.token_buckets = row_buckets(runner.max_entries), token_buckets(runner.max_graph_tokens)
    runner.speculating_buckets = row_buckets(runner.max_speculating) if runner.max_speculating else []
    decodes = [decode_shape(rows) for rows in runner.row_buckets[::-1]]
    verifications = [decode_shape(rows, runner.width) for rows in runner.speculating_buckets[::-1]]
    plain = [*map(runner.padded_chunks, runner.token_buckets[::-1]), *decodes]
    samples = [each for shape in decodes + verifications for each in _sample_shapes(shape) if _has_graph(each)]
    forwards, fills = plain + verifications, plain if runner.fills_draft_cache else []
    forwards = [each for shape in forwards for each in runner.with_adapters(shape)]
    pool = torch.cuda.graph_pool_handle()
    runner.sample.capture(samples, pool)
    runner.forward.capture(forwards, pool)
    runner.fill_draft_cache.capture(fills, pool)
    return len(samples) + len(forwards) + len(fills)


def _forward(runner: Runner, shape: ForwardShape, all_tokens: bool = False) -> None:
    _run_forwards(runner, shape, all_tokens)
    runner.fill_draft_cache(shape)


def _run_forwards(runner: Runner, shape: ForwardShape, all_tokens: bool = False) -> None:
    for each in runner.with_adapters(shape):
        runner.run_forward(each, all_tokens)


def _sample_shapes(shape: ForwardShape) -> list[SampleShape]:
    return [SampleShape(shape.entries, whole_vocabulary, shape.width) for whole_vocabulary in (True, False)]


def _has_graph(shape: SampleShape) -> bool:
    """Filters over many rows run eagerly, unless the pass also drafts, which takes too many launches."""
    return not shape.whole_vocabulary or shape.entries <= MOST_GRAPHED_FILTERS or shape.width > 1
