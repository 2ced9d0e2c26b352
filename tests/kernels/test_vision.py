import pytest
import torch

from tests.kernels.cases import DEVICE, FP8, REFERENCE, assert_close, make_batch, on_gpu, randn, random_cache


@pytest.mark.parametrize(
    ("dtype", "patches", "heads", "parts", "pairs"),
    [
        (torch.float32, 3, 3, 1, 6),
        (torch.float16, 2, 2, 2, 3),
        on_gpu(torch.bfloat16, 8160, 16, 1, 36),
        on_gpu(torch.bfloat16, 2520, 6, 2, 18),
    ],
)
def test_rope_turns_queries_and_keys_and_leaves_values(fused, dtype, patches, heads, parts, pairs):
    qkv, angles = randn(patches, 3, heads, 2 * parts * pairs, dtype=dtype), randn(patches, parts, pairs, scale=3)
    cos_sin, expected = torch.stack([angles.cos(), angles.sin()], 2), qkv.clone()
    REFERENCE.rotate_patches(expected, cos_sin)
    assert torch.equal(expected[:, 2], qkv[:, 2])
    fused.rotate_patches(qkv, cos_sin)
    assert_close(qkv, expected)


@pytest.mark.parametrize(
    ("dtype", "pages", "width", "window", "image", "context"),
    [
        (torch.float32, None, 24, None, 20, 70),
        (torch.float16, FP8, 16, 9, 37, 90),
        on_gpu(torch.bfloat16, None, 128, None, 256, 3000),
        on_gpu(torch.bfloat16, None, 256, 1024, 1120, 3000),
        on_gpu(torch.bfloat16, FP8, 256, 1024, 256, 700),
    ],
)
def test_an_images_tokens_see_all_of_it(fused, dtype, pages, width, window, image, context):
    """One image has text on both sides in its chunk, and a cache hit ends inside the other."""
    batch, blocks = make_batch([(1, 9), (image + 7, context), (6, 30)])
    cache = random_cache(blocks, 2, 16, width, width, pages or dtype)._replace(window=window)
    cache = cache._replace(key_scale=0.5, value_scale=2.0) if pages else cache
    runs = [[1, 5, context - image - 3, image], [0, image + 8, 24, 5]]
    q = randn(image + 14, 6, width, dtype=dtype)
    outputs = [REFERENCE.paged_attention(q, batch, cache, width**-0.5).contiguous() for _ in range(3)]
    for ops, out in zip((fused, REFERENCE), outputs, strict=False):
        ops.attend_within_images(q, out, batch, cache, width**-0.5, torch.tensor(runs, device=DEVICE).int(), image)
    assert_close(outputs[0], outputs[1])
    changed = (outputs[0] - outputs[2]).flatten(1).abs().amax(1) > 0
    assert changed[5 : 4 + image].all() and not changed[:5].any() and not changed[5 + image : 8 + image].any()
