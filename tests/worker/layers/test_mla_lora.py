"""LoRA on `kv_b_proj` through the kernels, against plain MLA with the adapter merged into the weights."""

import pytest
import torch

from shardline.kernels.layouts import MlaCache
from shardline.kernels.lora_layouts import Lora
from shardline.worker.layers.mla_lora import KvUpLora
from tests.kernels.cases import (
    DEVICE,
    REFERENCE,
    TOLERANCE,
    assert_close,
    fused_ops,
    on_gpu,
    randn,
    random_mla,
    random_rope,
)
from tests.kernels.test_mla import DEEPSEEK, FLASH, HALF, MIXED, TINY, poison_past_contexts, random_choice, step_of
from tests.serving import full


@pytest.mark.parametrize(
    ("sizes", "shape", "dtype", "top_k"),
    [
        full([(2, 9), (1, 5), (1, 20), (3, 3)], TINY, torch.float32, 0),
        on_gpu([(1, 9000), (1, 5), (1, 70), (3, 193)], FLASH, HALF, 0),
        on_gpu([*MIXED, (900, 1000)], DEEPSEEK, HALF, 0),
        on_gpu([*MIXED, (200, 2150)], FLASH, HALF, 2048),
    ],
)
def test_each_entry_attends_as_with_its_adapter_merged(sizes, shape, dtype, top_k):
    (heads, rank, nope_dim, rope_dim, value_dim), (batch, blocks) = shape, step_of(sizes, 16)
    rows = poison_past_contexts(randn(blocks, 16, rank + rope_dim, dtype=dtype), batch, sizes)
    widths, ranks = [heads * (nope_dim + rope_dim), rank + rope_dim], [5, 24]
    q, kv = randn(len(batch.slots), sum(widths), dtype=dtype).split(widths, 1)
    latent, rope = random_mla(*shape, dtype), random_rope(max(context for _, context in sizes), rope_dim)
    chosen = random_choice(batch, top_k, 16) if top_k else None
    a, b = randn(2, 32, rank + heads * (nope_dim + value_dim), dtype=dtype, scale=0.2 * rank**-0.25).tensor_split(
        [rank], 2
    )
    lora = Lora(a[:, :, None, None], b[:, :, None], torch.tensor(ranks, dtype=torch.int32, device=DEVICE), b.shape[2:])
    slots = torch.full_like(batch.slots, -1)
    for entry, start in enumerate(batch.entries.starts[:-1].tolist()):
        slots[start:] = (0, 1, 1, -1)[entry % 4]

    out = KvUpLora(fused_ops(), lora, slots, latent).attend(
        q, kv, batch, MlaCache(rows.clone(), rows[..., :0]), rope, chosen
    )
    for slot, own in enumerate([0, *ranks], -1):
        merged = latent._replace(up=latent.up + (b[slot, :own].float().T @ a[slot, :own].float()).view_as(latent.up))
        expected = REFERENCE.mla_attention(q, kv, batch, MlaCache(rows.clone(), rows[..., :0]), merged, rope, chosen)
        members = (slots == slot) & (batch.slots >= 0)
        assert_close(out[members], expected[members], 1.5 * TOLERANCE[dtype])
