import math
import random
from itertools import pairwise

import numpy as np
import pytest
import torch
import transformers

from shardline.kernels.sampling.reference import unpack_candidates
from tests.kernels.cases import DEVICE, ON_GPU, REFERENCE, make_state, new_row, on_gpu, randn
from tests.serving import full


def draw(ops, logits, rows, filtered=True, first_id=0, vocab=None):
    table, entries, _ = make_state(rows, [len(row.tokens) // 4 for row in rows], vocab or logits.shape[1])
    return ops.draw_candidates(logits, first_id, table, entries, filtered).amax(1)


def tokens_of(candidates):
    return unpack_candidates(candidates)[1].tolist()


def random_rows(logits, filters):
    """Rows with every mix of options, each aimed at the tokens that would otherwise win."""
    rng, rows = random.Random(0), []
    for row, likely in enumerate(logits.topk(8).indices.tolist()):
        choices = {
            "temperature": [0, 0.3, 0.7, 2],
            "repetition_penalty": [0.5, 1.8],
            "presence_penalty": [-1, 2],
            "frequency_penalty": [1.5],
            "logit_bias": [{likely[0]: -100, likely[7]: 3}],
            "min_length": [100],
        }
        if filters:
            choices |= {"top_k": [1, 2, 20, 50, 3000], "top_p": [0.01, 0.5, 0.95], "min_p": [0.05, 0.5, 1]}
        options = {name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.4}
        tokens = rng.choices(likely, k=6)
        rows.append(
            new_row(row, tokens, prompt_length=2, seed=rng.getrandbits(64), stop_token_ids=likely[:2], **options)
        )
    return rows


@pytest.mark.parametrize(
    ("filtered", "dtype"),  # bfloat16 is full of ties.
    [(False, torch.float32), (True, torch.bfloat16), full(False, torch.bfloat16), full(True, torch.float32)],
)
@pytest.mark.parametrize(("count", "vocab"), [(40, 4500), on_gpu(256, 151936)])
def test_draws_match_the_reference(fused, count, vocab, filtered, dtype):
    logits = randn(count, vocab, dtype=dtype, scale=3)
    rows = random_rows(logits, filtered)
    assert tokens_of(draw(fused, logits, rows, filtered)) == tokens_of(draw(REFERENCE, logits, rows, filtered))


def test_sharding_the_vocabulary_changes_no_draw(fused):
    logits = randn(12, 3000, scale=3)
    rows = random_rows(logits, filters=False)
    for ops in (fused, REFERENCE):
        runs = [draw(ops, logits[:, a:b].contiguous(), rows, False, a, 3000) for a, b in ((0, 2176), (2176, 3000))]
        assert tokens_of(torch.maximum(*runs)) == tokens_of(draw(REFERENCE, logits, rows))


FILTERS = [{"top_k": 5}, {"top_p": 0.7}, {"min_p": 0.2}, {"top_k": 8, "top_p": 0.8}]


@pytest.mark.parametrize(
    ("options", "varying"),
    [({}, "seed"), *((each, "position") for each in [{}, *FILTERS]), *(full(each, "seed") for each in FILTERS)],
)
def test_draws_follow_the_distribution_of_transformers(fused, options, varying):
    logits, count = randn(1, 16), 1500
    scores = transformers.TemperatureLogitsWarper(0.8)(None, logits)
    warpers = {"top_k": "TopKLogitsWarper", "top_p": "TopPLogitsWarper", "min_p": "MinPLogitsWarper"}
    for name, value in options.items():
        scores = getattr(transformers, warpers[name])(value)(None, scores)
    expected = scores[0].softmax(0).cpu() * count
    places = [(i, 1) if varying == "seed" else (0, i + 1) for i in range(count)]
    rows = [new_row(i, [0] * n, seed=seed, temperature=0.8, **options) for i, (seed, n) in enumerate(places)]
    drawn = tokens_of(draw(fused if ON_GPU else REFERENCE, logits.repeat(count, 1), rows))
    observed = torch.tensor(drawn).bincount(minlength=16)
    assert observed[expected == 0].sum() == 0
    # Chi-squared with at most 15 degrees of freedom passes 45 once in 10,000 times.
    assert ((observed - expected) ** 2 / expected)[expected > 0].sum() < 45


def test_penalties_follow_their_definitions(fused):
    logits = torch.tensor([[4.0, 3.0, -1.0, -1.5]], device=DEVICE)
    for options, score, token in [
        ({"repetition_penalty": 2}, 2.0, 0),  # The prompt counts here alone.
        ({"repetition_penalty": 2, "logit_bias": {0: -9, 1: -9}}, -1.5, 3),
        ({"presence_penalty": -1.5}, 4.5, 1),
        ({"frequency_penalty": -1.5}, 6.0, 1),
        ({"min_length": 5, "stop_token_ids": [0, 1]}, -1.0, 2),
        ({"min_length": 4, "stop_token_ids": [0, 1]}, 4.0, 0),
    ]:
        for ops in (fused, REFERENCE):
            rows = [new_row(0, [0, 2, 1, 1], prompt_length=2, temperature=0, **options)]
            assert [part.item() for part in unpack_candidates(draw(ops, logits, rows))] == [score, token]


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_logits_that_are_not_finite_are_flagged(fused, bad):
    logits = randn(4, 300)
    logits[:3, 17] = bad
    rows = [new_row(i, [0], **options) for i, options in enumerate([{}, {"temperature": 0}, {"top_p": 0.5}, {}])]
    for ops in (fused, REFERENCE):
        assert unpack_candidates(draw(ops, logits, rows))[0].isfinite().tolist() == [False, False, False, True]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("vocab", [50, 9000, on_gpu(151936)])
def test_top_logprobs(fused, vocab, dtype):
    wanted = [20, 0, 5]
    logits = randn(3, vocab, dtype=dtype, scale=3)
    logits[0, 3::4096] = 15  # Ties, all in one lane of the kernel.
    table, entries, _ = make_state([new_row(i, [0], logprobs=n) for i, n in enumerate(wanted)], [1] * 3, vocab)
    drawn = torch.tensor([7, 0, vocab - 1], dtype=torch.int32, device=DEVICE)
    ids, logprobs = fused.top_logprobs(logits, drawn, table, entries)
    expected_ids, expected = REFERENCE.top_logprobs(logits, drawn, table, entries)
    for entry, n in enumerate(wanted):
        assert torch.equal(ids[entry, : n + 1], expected_ids[entry, : n + 1])
        torch.testing.assert_close(logprobs[entry, : n + 1], expected[entry, : n + 1], atol=1e-4, rtol=0)
        torch.testing.assert_close(expected[entry, 1 : n + 1], logits[entry].float().log_softmax(0).topk(n).values)


@pytest.mark.parametrize(("count", "vocab"), [(12, 4500), on_gpu(256, 151936)])
def test_a_constrained_row_draws_as_if_the_other_tokens_were_impossible(fused, count, vocab):
    logits = randn(count, vocab, scale=3)
    share = torch.tensor([0.5, 0.002, 0.0, 1.0], device=DEVICE).repeat(count // 4)
    allowed = torch.rand_like(logits) < share[:, None]
    allowed[torch.arange(count), logits.topk(2).indices[:, 1]] = True  # One of the rows' stop tokens.
    bits = np.packbits(allowed.cpu().numpy(), axis=1, bitorder="little")
    masks = torch.from_numpy(np.pad(bits, ((0, 0), (0, -bits.shape[1] % 4))).view(np.int32))
    allowed[0] = True  # The first row has no grammar, and its mask must be ignored.
    for filtered, cuts in ((True, [0, vocab]), (False, [0, 2190, vocab])):
        rows = random_rows(logits, filtered)[::-1]  # Masks go by entry, not by row.
        for new, likely in zip(rows, logits.topk(2).indices.tolist(), strict=True):
            new.stop_token_ids[:] = likely
        expected = tokens_of(draw(REFERENCE, logits.masked_fill(~allowed, -math.inf), rows, filtered))
        table, entries, _ = make_state(rows, [len(row.tokens) // 4 for row in rows], vocab)
        table.constrained[entries.rows[1:]] = 1
        table.masks.copy_(masks)
        for ops in (fused, REFERENCE):
            runs = [
                ops.draw_candidates(logits[:, a:b].contiguous(), a, table, entries, filtered) for a, b in pairwise(cuts)
            ]
            scores, drawn = unpack_candidates(torch.cat(runs, 1).amax(1))
            assert scores.isfinite().all() and allowed[torch.arange(count), drawn].all()
            assert drawn[share > 0].tolist() == torch.tensor(expected)[share.cpu() > 0].tolist()


def packed(tokens):
    return np.array(tokens, np.int32).tobytes()


@pytest.mark.parametrize("options", [{"temperature": 0}, {"top_k": 1}])
def test_bans_match_those_of_transformers(fused, options):
    rng, logits, rows, expected = random.Random(0), randn(24, 2500, scale=3), [], []
    for row, likely in enumerate(logits.topk(4).indices.tolist()):
        prompt, output = rng.choices(likely, k=20), rng.choices(likely, k=rng.choice([0, 1, 3, 30]))
        words = [[*(prompt + output)[-rng.choice([1, 2, 15]) :], token] for token in likely[: rng.randint(1, 4)]]
        words += [rng.choices(range(2500), k=rng.randint(1, 16)) for _ in range(rng.choice([0, 70]))]
        words += [likely[:1]] * (row % 5 == 0)
        rng.shuffle(words)
        allowed = [*likely[1:], *rng.choices(range(2500), k=9)] if row % 3 == 0 else []
        bans = {"bad_words": map(packed, words), "allowed_token_ids": packed(allowed)}
        rows.append(new_row(row, prompt + output, prompt_length=len(prompt), **bans, **options))
        # As in vLLM, the prompt does not count as the start of a word.
        history = torch.tensor([[-1] * 16 + output], device=DEVICE)
        scores = transformers.NoBadWordsLogitsProcessor(words)(history, logits[row : row + 1])[0].tolist()
        expected.append(max(allowed or range(2500), key=scores.__getitem__))
    assert 8 < sum(token != best for token, best in zip(expected, logits.argmax(1).tolist(), strict=True)) < 24
    for ops in (fused, REFERENCE):
        assert tokens_of(draw(ops, logits, rows)) == expected
