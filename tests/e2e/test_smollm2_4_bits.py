"""A real checkpoint that compressed-tensors has quantised answers sensibly, with the perplexity of transformers."""

import shutil
from pathlib import Path

import pytest
import torch
from openai import OpenAI
from safetensors.torch import save_file
from transformers import AutoTokenizer

from tests.checkpoints import edit_config, load_reference, smollm2_folder
from tests.e2e.reference import LOGPROB_TOLERANCE
from tests.serving import serve
from tests.w4_checkpoints import compressed

pytestmark = pytest.mark.full

WEIGHTS = {"group_size": 32, "symmetric": False}


def save_quantised(folder, model):
    """Also replaces the model's weights with what the library reads back."""
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(num_bits=4, **WEIGHTS))
    stored = {}
    for name, weight in model.model.state_dict(prefix="model.").items():
        if not name.endswith("_proj.weight"):
            stored[name] = weight.bfloat16()
            continue
        scale, zero_point = calculate_qparams(*weight.bfloat16().unflatten(1, (-1, 32)).aminmax(dim=2), scheme.weights)
        state = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero_point}
        packed = PackedQuantizationCompressor.compress(state, scheme)
        stored |= {name.removesuffix("weight") + role: each.contiguous() for role, each in packed.items()}
        weight.copy_(
            PackedQuantizationCompressor.decompress(packed | {"weight_scale": scale.float()}, scheme)["weight"]
        )
    for file in smollm2_folder().glob("*.json"):
        shutil.copyfile(file, folder / file.name)
    save_file(stored, folder / "model.safetensors")
    edit_config(folder, quantization_config=compressed("pack-quantized", **WEIGHTS))


def test_it_answers_and_has_the_references_perplexity(tmp_path):
    model, licence = load_reference(smollm2_folder()), Path(__file__).parents[2] / "LICENSE"
    save_quantised(tmp_path, model)
    prose = AutoTokenizer.from_pretrained(smollm2_folder()).encode(" ".join(licence.read_text().split()))[:400]
    with torch.no_grad():
        expected = model(torch.tensor([prose]), labels=torch.tensor([prose])).loss.item()
    flags = ("--dtype", "float32", "--num-gpu-blocks-override", 40, "--served-model-name", "smol")
    with serve(tmp_path, *flags) as server, OpenAI(base_url=f"{server.http_url}/v1", api_key="unused") as client:
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        reply = client.chat.completions.create(model="smol", messages=messages, temperature=0, max_tokens=12)
        scored = client.completions.create(model="smol", prompt=prose, echo=True, logprobs=0, max_tokens=0)
    loss = -torch.tensor(scored.choices[0].logprobs.token_logprobs[1:]).mean().item()
    print(f"Loss {loss:.5f} against {expected:.5f}: {reply.choices[0].message.content}")
    assert "Paris" in reply.choices[0].message.content
    assert loss == pytest.approx(expected, abs=LOGPROB_TOLERANCE)
