"""Checking a served reply against transformers."""

import asyncio
import random
from collections.abc import Sequence
from pathlib import Path

import pytest
import torch

from shardline import AsyncClient, Generation
from tests.checkpoints import TINY_SHAPE, load_reference
from tests.serving import serve

LOGPROB_TOLERANCE = 1e-3
TIE = 1e-4  # Rounding varies with the batch and the sharding, so it may decide between tokens this close.


def reference_logprobs(model, prompt: Sequence[int], output: Sequence[int]) -> torch.Tensor:
    """[output, vocab]: the distribution from which each output token was drawn."""
    with torch.no_grad():
        logits = model(torch.tensor([[*prompt, *output[:-1]]]), logits_to_keep=len(output)).logits
    return logits[0].log_softmax(-1)


def assert_greedy(model, prompt: Sequence[int], reply: Generation) -> None:
    """Every token is the one that transformers picks after the same tokens, with the same logprobs."""
    expected = reference_logprobs(model, prompt, reply.token_ids)
    ties = 0
    for token, drawn, row in zip(reply.token_ids, reply.logprobs, expected, strict=True):
        assert row.max() - row[token] <= TIE, f"drew {token}, not {row.argmax()}"
        ties += token != row.argmax()
        assert drawn.logprob == pytest.approx(row[token].item(), abs=LOGPROB_TOLERANCE)
        reported = list(drawn.top.values())
        assert reported == pytest.approx(row[list(drawn.top)].tolist(), abs=LOGPROB_TOLERANCE)
        assert reported == pytest.approx(row.topk(len(reported)).values.tolist(), abs=LOGPROB_TOLERANCE)
    assert ties <= 1


def generate_together(
    address: str, prompts: Sequence[Sequence[int]], lengths: Sequence[int], top: int = 3
) -> list[Generation]:
    """Greedy replies of exactly these lengths, all asked for at once."""

    async def generate() -> list[Generation]:
        async with AsyncClient(address) as client:
            return await asyncio.gather(
                *(
                    client.generate(prompt, max_tokens=length, temperature=0, logprobs=top, ignore_eos=True)
                    for prompt, length in zip(prompts, lengths, strict=True)
                )
            )

    replies = asyncio.run(generate())
    assert [len(reply.token_ids) for reply in replies] == list(lengths)
    return replies


def serve_mixed_prompts(folder: Path, *flags: object, top: int = 3, **options) -> list[tuple[list[int], Generation]]:
    """Prompts and their replies, from a server of a tiny checkpoint. They span chunks, and two share a prefix."""
    rng = random.Random(0)
    prompts = [rng.choices(range(TINY_SHAPE["vocab_size"]), k=length) for length in (1, 15, 16, 70, 300)]
    prompts.append(prompts[3][:40])
    with serve(folder, "--skip-tokenizer-init", "--max-num-batched-tokens", 128, *flags, **options) as server:
        replies = generate_together(server.grpc_address, prompts, [20, 3, 18, 1, 12, 9], top)
    return list(zip(prompts, replies, strict=True))


def assert_serves_like_transformers(folder: Path, *flags: object, reference: Path | None = None, **options) -> None:
    replies = serve_mixed_prompts(folder, "--dtype", "float32", *flags, **options)
    model = load_reference(reference or folder)
    for prompt, reply in replies:
        assert_greedy(model, prompt, reply)
