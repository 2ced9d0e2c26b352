import math
import random

import pytest
import torch

from shardline.config.speculation import Speculation
from shardline.contracts.sampling import NO_TOKEN, NOT_FINITE, REJECTED
from shardline.kernels.drafts.reference import Replies
from shardline.kernels.sampling.reference import pack_candidates
from tests.kernels.cases import (
    DEVICE,
    FP8,
    REFERENCE,
    assert_close,
    fused_ops,
    make_launcher,
    make_state,
    new_row,
    on_gpu,
    randn,
    random_cache,
)
from tests.serving import full


@pytest.fixture(params=["fused", "reference"])
def ops(request, fused):
    return fused if request.param == "fused" else REFERENCE


def decoding(row, tokens, **options):
    return new_row(row, tokens, computed=len(tokens) - 1, **options)


def state_with(rows, drafts, **options):
    table, entries, _ = make_state(rows, [1] * len(rows), **options)
    for new, tokens in zip(rows, drafts, strict=True):
        length = len(new.tokens) // 4
        table.token_ids[new.row, length : length + len(tokens)] = torch.tensor(tokens, dtype=torch.int32)
        table.drafts[new.row] = len(tokens)
    return table, entries


def drafts_of(table, row):
    return table.token_ids[row, int(table.length[row]) :][: int(table.drafts[row])].tolist()


def candidates_for(tokens):
    """Three a draw, of which the given token is the best. None stands for NaN logits."""
    scores = torch.tensor([[-3.0, math.inf if token is None else -1.0, -2.0] for token in tokens], device=DEVICE)
    return pack_candidates(scores, torch.tensor([[0, token or 0, 0] for token in tokens], device=DEVICE))


@pytest.mark.parametrize("singly", [True, False])
def test_prepare_verification(ops, singly):
    rows = [decoding(2, range(20)), decoding(0, range(5)), decoding(1, range(9)), decoding(3, [4])]
    table, entries = state_with(rows, [[70, 71], [72], [73], []], padding=1)
    table.frozen[1], table.rope_shift[2] = 1, -7
    batch = ops.prepare_verification(table, entries, 3, 16, singly)
    assert batch.rope_positions.tolist() == [12, 13, 14, 4, 5, *[0] * 10]
    assert batch.token_ids.tolist() == [19, 70, 71, 4, 72, 0, 0, 0, 0, 4, *[0] * 5]
    assert batch.positions.tolist() == [19, 20, 21, 4, 5, *[0] * 10]
    first, second, third = (table.blocks[at].item() * 16 for at in ((2, 1), (0, 0), (3, 0)))
    assert batch.slots.tolist() == [
        first + 3,
        first + 4,
        first + 5,
        second + 4,
        second + 5,
        *[-1] * 4,
        third,
        *[-1] * 5,
    ]
    if singly:
        assert batch.entries.rows.tolist() == [2, 2, 2, 0, 0, 0, 1, 1, 1, 3, 3, 3, 0, 0, 0]
        assert batch.entries.starts.tolist() == list(range(16))
        assert batch.context_lens.tolist() == [20, 21, 22, 5, 6, 0, 0, 0, 0, 1, *[0] * 5]
    else:
        assert batch.entries.rows.tolist() == [2, 2, 0, 0, 1, 1, 3, 3, 0, 0]
        assert batch.entries.starts.tolist() == [0, 3, 3, 5, 6, 6, 9, 10, 12, 12, 15]
        assert batch.context_lens.tolist() == [22, 0, 6, 0, 0, 0, 1, 0, 0, 0]


def test_a_draw_after_drafts_is_the_draw_after_appending_them(ops):
    rng, logits = random.Random(0), randn(1, 300, scale=2).repeat(18, 1)
    likely = logits[0].topk(3).indices.tolist()
    options = [
        {"temperature": 0, "frequency_penalty": 0.7},
        {"temperature": 0, "presence_penalty": 2},
        {"temperature": 0.2, "repetition_penalty": 3},
        {"temperature": 0, "min_length": 4, "stop_token_ids": likely[:1]},
        {"top_k": 20, "top_p": 0.9, "min_p": 0.01},
        {},
    ]
    drafts = [[likely[0], rng.choice(likely[:2])] for _ in options]
    table, entries = state_with([decoding(i, [1, 2], **each) for i, each in enumerate(options)], drafts, vocab=300)
    together = ops.draw_candidates(logits, 0, table, entries, True).amax(1).view(6, 3)
    for place in range(3):
        alone = ops.draw_candidates(logits[:6], 0, table, entries, True, place).amax(1)
        rows = [decoding(i, [1, 2, *drafts[i][:place]], prompt_length=2, **each) for i, each in enumerate(options)]
        appended = ops.draw_candidates(logits[:6], 0, *state_with(rows, [[]] * 6, vocab=300), True).amax(1)
        assert together[:, place].tolist() == alone.tolist() == appended.tolist()


def test_commit_keeps_drafts_while_they_are_drawn(ops):
    cases = [  # Options, drafts, draws, outcome, frozen.
        ({"presence_penalty": 1}, [7, 7], [7, 7, 9], [7, 7, 9], 0),
        ({}, [7, 8], [7, 6, 9], [7, 6, REJECTED], 0),
        ({}, [7, 8], [6, 8, None], [6, REJECTED, REJECTED], 0),
        ({}, [7], [7, 0, 0], [7, 0, NO_TOKEN], 0),
        ({}, [], [0, 0, 0], [0, NO_TOKEN, NO_TOKEN], 0),
        ({"stop_token_ids": [8]}, [7, 8], [7, 8, 9], [7, 8, REJECTED], 1),
        ({"stop_token_ids": [9]}, [7, 8], [6, 9, 9], [6, REJECTED, REJECTED], 0),
        ({"max_length": 5}, [7], [7, 8, 9], [7, 8, NO_TOKEN], 1),
        ({}, [7, 8], [7, None, 9], [7, NOT_FINITE, REJECTED], 1),
    ]
    rows = [decoding(row, [1, 2, 3], **case[0]) for row, case in enumerate(cases)]
    table, entries = state_with(rows, [case[1] for case in cases], padding=1)
    candidates = candidates_for([token for case in cases for token in case[2]] + [1, 1, 1])
    drawn = ops.commit_tokens(candidates, table, entries).view(-1, 3)
    assert drawn.tolist() == [*(case[3] for case in cases), [NO_TOKEN] * 3]
    for row, (*_, outcome, frozen) in enumerate(cases):
        appended = [token for token in outcome if token >= 0]
        assert table.token_ids[row, 3 : int(table.length[row])].tolist() == appended
        assert (table.frozen[row], table.drafts[row]) == (frozen, 0)
        assert table.computed[row] == 2 + len(appended) + (NOT_FINITE in outcome)
    assert table.seen[0, 6:10].tolist() == [0, 4, 0, 2]
    places = torch.arange(30, device=DEVICE).float()[:, None].repeat(1, 5)
    assert ops.take_last_drawn(places, drawn)[:, 4].tolist() == [2, 4, 6, 10, 12, 16, 18, 22, 24, 27]


def test_forced_acceptance_keeps_the_share_asked_for(fused):
    def commit(ops, count):
        rows = [decoding(row, [1, 2, 3], seed=row) for row in range(count)]
        chance = Speculation("mtp", 3, forced_acceptance=0.7).forced_chance
        return ops.commit_tokens(candidates_for([5] * 4 * count), *state_with(rows, [[7] * 3] * count), chance)

    drawn = commit(REFERENCE, 600)
    assert (drawn == 7).sum().item() / 1800 == pytest.approx(0.7, abs=0.04)
    assert torch.equal(commit(fused, 10), drawn[:40])


def test_append_draft(ops):
    rows = [decoding(row, [1, 2, 3], max_length=5 if row == 1 else 6) for row in range(5)]
    table, entries = state_with(rows, [[7], [7], [], [7], [7]], padding=1)
    table.frozen[3], table.rope_shift[0] = 1, -2
    batch = ops.append_draft(candidates_for([8, 8, 8, 8, None, 8]), table, entries, 1, 16)
    assert batch.rope_positions.tolist() == [1, *[0] * 5]
    assert [drafts_of(table, row) for row in range(5)] == [[7, 8], [7], [], [7], [7]]
    fields = torch.stack([batch.token_ids, batch.positions, batch.slots, batch.context_lens], 1).tolist()
    assert fields == [[8, 3, table.blocks[0, 0].item() * 16 + 3, 4], *[[0, 0, -1, 0]] * 5]


def test_look_up_drafts(ops):
    cases = [  # Tokens, room left, drafts.
        ([1, 2, 3, 50, 51, 52, 2, 3, 60, 1, 2, 3], 9, [50, 51, 52]),  # The longest match,
        ([2, 3, 50, 2, 3, 60, 61, 62, 2, 3], 9, [60, 61, 62]),  # and then the latest.
        ([9, 1, 2, 3, 50, 8, 1, 2, 3, 60, 9, 1, 2, 3], 9, [60, 9, 1]),  # No longer than asked.
        ([1, 2, 1, 2], 9, [1, 2, 1]),
        ([4, 4, 4], 9, [4, 4, 4]),
        ([3, 50, 3], 9, []),
        ([3], 9, []),
        ([1, 2, 50, 51, 1, 2], 2, [50]),
        ([1, 2, 50, 51, 1, 2], 1, []),
        ([*range(5000), 4095, 4096], 9, [4097, 4098, 4099]),
    ]
    rows = [decoding(row, tokens, max_length=len(tokens) + room) for row, (tokens, room, _) in enumerate(cases)]
    table, entries = state_with(rows, [[]] * len(rows), padding=1)
    ops.look_up_drafts(table, entries, range(2, 4), 3)
    assert [drafts_of(table, row) for row in range(len(rows))] == [case[2] for case in cases]


def test_a_block_of_masks_ends_with_its_row_and_becomes_drafts(ops):
    lengths = [99, 7, 5, 99, 99]
    rows = [decoding(row, range(4), max_length=length) for row, length in enumerate(lengths)]
    table, entries = state_with(rows, [[]] * 5, padding=1)
    table.frozen[3] = 1
    assert ops.mask_drafts(table, entries, 4, 9).view(6, 4).tolist() == [
        [7] * 4, [6, 6, 6, 0], [4, 0, 0, 0], [0] * 4, [7] * 4, [0] * 4,
    ]  # fmt: skip
    assert [drafts_of(table, row) for row in range(5)] == [[9] * 3, [9] * 2, [], [], [9] * 3]
    ops.unmask_drafts(candidates_for([None, 11, 12, 13] * 4 + [10, 11, None, 13] * 2), table, entries)
    assert [drafts_of(table, row) for row in range(5)] == [[11, 12, 13], [11, 12], [], [], [11]]
    assert table.token_ids[:5, :4].tolist() == [[0, 1, 2, 3]] * 5


def replies_of(replies, row_scopes, size, oldest):
    """Each reply is its scope and its tokens. The last ends at `oldest`."""
    pairs = [(token, scope) for scope, tokens in replies for token in (*tokens, -1)]
    tokens, scopes = torch.tensor(([(-1, 0)] * size + pairs)[-size:], device=DEVICE).roll(oldest, 0).T
    return Replies(
        tokens.int().contiguous(), scopes.contiguous(), scopes.new_tensor(row_scopes), tokens.int().new_tensor([oldest])
    )


def test_suffix_lookup_takes_the_longest_match_in_its_scope_and_then_the_latest(ops):
    other = 1 + 2**32  # Equal to 1 in its low half.
    earlier = [(1, [1, 2, 3, 10, 11, 12, 13]), (1, [2, 3, 20, 21]), (other, [7, 1, 2, 3, 30, 31]), (1, [4, 5, 40])]
    cases = [
        (1, [7, 1, 2, 3], [10, 11, 12]),  # A match of three gives three drafts.
        (1, [9, 2, 3], [20, 21]),
        (other, [7, 1, 2, 3], [30, 31]),
        (2, [7, 1, 2, 3], []),
        (1, [2, 3, 50, 2, 3], [50, 2]),
        (1, [4, 5], [40]),
        (1, [5, 40], []),  # Nothing followed.
        (2, [8] * 6, [8] * 4),
    ]
    table, entries = state_with([decoding(row, case[1]) for row, case in enumerate(cases)], [[]] * 8, padding=1)
    scopes = [case[0] for case in cases] + [0] * (len(table.length) - len(cases))
    ops.look_up_suffixes(table, entries, replies_of(earlier, scopes, 32, 20), 24, 1.0, 4)
    assert [drafts_of(table, row) for row in range(8)] == [case[2] for case in cases]


@pytest.mark.parametrize("ring", [1, 8192])
def test_fused_suffix_lookup_matches_the_reference_on_random_text(fused, ring):
    rng, found = random.Random(0), []
    earlier = [(rng.randint(1, 2), rng.choices(range(4), k=rng.randint(2, 90))) for _ in range(200)]
    texts = [rng.choices(range(4), k=length) for length in (1, 2, 30, 30, 4200)]
    for ops in (fused, REFERENCE):
        rows = [decoding(row, text, max_length=len(text) + (3 if row == 3 else 8)) for row, text in enumerate(texts)]
        table, entries = state_with(rows, [[]] * 5)
        scopes = [1 + row % 2 for row in range(len(table.length))]
        ops.look_up_suffixes(table, entries, replies_of(earlier, scopes, ring, 5000 % ring), 6, 1.5, 7)
        found.append([drafts_of(table, row) for row in range(5)])
    assert found[0] == found[1] and len(found[0][3]) == 2 and len(found[0][4]) == 7


@pytest.mark.parametrize(
    ("dtype", "width", "heads", "head_dim", "block_size", "lengths", "option"),
    [
        (torch.float32, 7, (3, 1), 16, 16, [140, 1], "causal"),
        full(torch.float16, 16, (12, 2), 24, 128, [700, 64], "both ways"),
        full(torch.float32, 8, (2, 2), 32, 64, [200], "gated"),
        full(torch.float16, 8, (2, 1), 32, 64, [200], "fp8"),
        full(torch.float32, 8, (4, 2), 32, 64, [200], "sink logits"),
        *(on_gpu(torch.bfloat16, 16, (32, 8), 128, 64, [9000, 1, 65, 700], each) for each in ("causal", "fp8")),
        on_gpu(torch.bfloat16, 16, (32, 8), 128, 64, [20000], "both ways"),
        on_gpu(torch.bfloat16, 16, (24, 4), 256, 64, [5000, 300], "gated"),
    ],
)
def test_attention_of_many_drafts(dtype, width, heads, head_dim, block_size, lengths, option):
    """The first row has all its drafts, the second two, and the rest none."""
    fused = fused_ops(make_launcher(cuda=False))
    counts = [width - 1, 2, 0, 0][: len(lengths)]
    rows = [new_row(row, range(n + counts[row]), computed=n - 1) for row, n in enumerate(lengths)]
    table, entries, blocks = make_state(rows, [1] * len(rows), block_size=block_size, padding=1)
    table.drafts[: len(rows)] = torch.tensor(counts)
    batch = REFERENCE.prepare_verification(table, entries, width, block_size, True)
    cache, live = random_cache(blocks, heads[1], block_size, head_dim, head_dim, dtype), batch.context_lens > 0
    if option == "both ways":
        batch = batch._replace(context_lens=batch.context_lens.view(-1, width).amax(1).repeat_interleave(width) * live)
    elif option == "fp8":
        cache = cache._replace(keys=cache.keys.to(FP8), values=cache.values.to(FP8), key_scale=0.5, value_scale=2.0)
    elif option == "sink logits":
        cache = cache._replace(sink_logits=3 + randn(heads[0]))
    elif option == "causal":  # The last draft has overflowed, which no other token may notice.
        slot, live[width - 1] = int(batch.slots[width - 1]), False
        cache.values[slot // block_size, :, slot % block_size] = math.nan
    q = randn(len(live), heads[0], head_dim * (1 + (option == "gated")), dtype=dtype)
    assert_close(*(ops.paged_attention(q, batch, cache, head_dim**-0.5)[live] for ops in (fused, REFERENCE)))
