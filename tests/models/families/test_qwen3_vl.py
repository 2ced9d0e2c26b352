"""Qwen3-VL-MoE's experts as they are released: fused, and as [inputs, outputs]."""

import pytest
import torch

from tests.checkpoints import edit_config, edit_tensors
from tests.e2e.reference import LOGPROB_TOLERANCE
from tests.fp8_checkpoints import BLOCKS, FORMATS, _quantise, quantization_config
from tests.images import save_image_model
from tests.serving import full
from tests.worker.threaded_gang import TOKENS, ThreadedGang


@pytest.mark.parametrize("fp8", [full(False), True])
def test_transposed_experts(tmp_path, fp8):
    """With a width of 384, a second rank starts inside a block of scales."""
    model, _ = save_image_model(tmp_path, "qwen3_vl_moe", hidden_size=256, moe_intermediate_size=384, num_experts=4)
    stored, generator = {}, torch.Generator().manual_seed(0)
    for name, weight in model.state_dict().items():
        if ".experts." in name:
            stored[name] = weight.mT.contiguous()
            if fp8:
                values, scales, real = _quantise(stored[name], FORMATS[BLOCKS], True, generator)
                stored |= {name: values, f"{name}_scale_inv": scales}
                weight.copy_(real.mT)
    edit_tensors(tmp_path, lambda tensors: tensors.update(stored))
    if fp8:
        edit_config(tmp_path, quantization_config=quantization_config(FORMATS[BLOCKS]))
    with torch.no_grad():
        expected = model(input_ids=TOKENS[None]).logits[0].log_softmax(1)
    for ranks in (1, 2):
        assert (ThreadedGang(tmp_path, ranks).logprobs() - expected).abs().max() <= LOGPROB_TOLERANCE
