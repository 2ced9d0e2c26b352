"""openPangu Pro MoE v2, which transformers lacks: a random checkpoint, and its forward pass with no cache."""

import json
import math
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

ARCHITECTURE = "PanguProMoEV2ForCausalLM"


def save_pangu(folder: Path, shape: dict, dtype: torch.dtype) -> None:
    c = SimpleNamespace(**shape)
    hidden, key, value, kv_heads = c.hidden_size, c.qk_nope_dim + c.qk_rope_dim, c.v_channels, c.num_key_value_heads
    shapes = {"model.embed_tokens.weight": (c.vocab_size, hidden), "lm_head.weight": (c.vocab_size, hidden)}
    for index in range(c.num_hidden_layers):
        norms = ["input", "post_attention", *(["pre_mlp", "post_mlp"] if c.sandwich_norm else [])]
        layer = {f"{norm}_layernorm.weight": (hidden,) for norm in norms} | {
            "self_attn.qkv_proj.weight": ((c.num_attention_heads + kv_heads) * key + kv_heads * value, hidden),
            "self_attn.o_proj.weight": (hidden, c.num_attention_heads * value),
            "self_attn.k_layernorm.weight": (key,),
            "self_attn.param_sink_key": (c.param_sink_number, kv_heads, key),
        }
        if c.param_sink_with_value:
            layer["self_attn.param_sink_value"] = (c.param_sink_number, kv_heads, value)
        widths = {"mlp": c.intermediate_size}
        if index >= c.first_k_dense_replace:
            widths = {f"mlp.experts.{expert}": c.moe_intermediate_size for expert in range(c.n_routed_experts)}
            widths["mlp.shared_experts"] = c.n_shared_experts * c.moe_intermediate_size
            layer["mlp.gate.weight"] = (c.n_routed_experts, hidden)
            if c.router_enable_expert_bias:
                layer["mlp.e_score_correction_bias"] = (c.n_routed_experts,)
        for mlp, width in widths.items():
            layer |= {f"{mlp}.{half}_proj.weight": (width, hidden) for half in ("gate", "up")}
            layer[f"{mlp}.down_proj.weight"] = (hidden, width)
        shapes |= {f"model.layers.{index}.{name}": size for name, size in layer.items()}
    shapes["model.norm.weight"] = (hidden,)
    deviations = {1: 0.3, 2: c.initializer_range, 3: 2.0}
    tensors = {name: ("norm" in name) + torch.randn(size) * deviations[len(size)] for name, size in shapes.items()}
    folder.mkdir(parents=True, exist_ok=True)
    save_file({name: tensor.to(dtype) for name, tensor in tensors.items()}, folder / "model.safetensors")
    named = {"architectures": [ARCHITECTURE], "model_type": "PanguProMoE", "dtype": str(dtype).removeprefix("torch.")}
    (folder / "config.json").write_text(json.dumps(shape | named))


class PlainPangu:
    """Called as a model of transformers is, with a batch of one."""

    def __init__(self, folder: Path):
        self.config = SimpleNamespace(**json.loads((folder / "config.json").read_text()))
        self._tensors = {name: tensor.float() for name, tensor in load_file(folder / "model.safetensors").items()}

    def __call__(self, input_ids=None, inputs_embeds=None, logits_to_keep=0, output_hidden_states=True):
        x = (self._tensors["model.embed_tokens.weight"][input_ids] if inputs_embeds is None else inputs_embeds)[0]
        for index in range(self.config.num_hidden_layers):
            layer = f"model.layers.{index}"
            attended = self._attention(self._norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn")
            if self.config.sandwich_norm:
                x = x + self._norm(attended, f"{layer}.post_attention_layernorm")
                mixed = self._mlp(self._norm(x, f"{layer}.pre_mlp_layernorm"), f"{layer}.mlp")
                x = x + self._norm(mixed, f"{layer}.post_mlp_layernorm")
            else:
                x = x + attended
                x = x + self._mlp(self._norm(x, f"{layer}.post_attention_layernorm"), f"{layer}.mlp")
        x = self._norm(x, "model.norm")[None]
        return SimpleNamespace(logits=self._linear(x[:, -logits_to_keep:], "lm_head"), hidden_states=[x])

    def _attention(self, x, name):
        c, count = self.config, len(x)
        heads, kv_heads, width = c.num_attention_heads, c.num_key_value_heads, c.qk_nope_dim + c.qk_rope_dim
        q, k, v = self._linear(x, f"{name}.qkv_proj").split(
            [heads * width, kv_heads * width, kv_heads * c.v_channels], 1
        )
        q = self._turn(q.view(count, heads, width))
        k = self._turn(self._norm(k.view(count, kv_heads, width), f"{name}.k_layernorm"))
        no_values = torch.zeros(c.param_sink_number, kv_heads, c.v_channels)
        k = torch.cat([self._norm(self._tensors[f"{name}.param_sink_key"], f"{name}.k_layernorm"), k])
        v = torch.cat([self._tensors.get(f"{name}.param_sink_value", no_values), v.view(count, kv_heads, -1)])
        k, v = (each.repeat_interleave(heads // kv_heads, 1) for each in (k, v))
        scores = torch.einsum("thd,shd->hts", q, k) / math.sqrt(width)
        later = torch.ones(count, len(k), dtype=torch.bool).triu(c.param_sink_number + 1)
        mixed = torch.einsum("hts,shd->thd", scores.masked_fill(later, -math.inf).softmax(2), v)
        return self._linear(mixed.flatten(1), f"{name}.o_proj")

    def _turn(self, x):
        """Neighbours among the first dimensions are the two parts of a complex number."""
        width = self.config.qk_rope_dim
        angles = torch.arange(len(x))[:, None, None] * self.config.rope_theta ** (-torch.arange(0, width, 2) / width)
        turned = torch.complex(x[..., 0:width:2], x[..., 1:width:2]) * torch.exp(1j * angles)
        return torch.cat([torch.view_as_real(turned).flatten(2), x[..., width:]], 2)

    def _mlp(self, x, name):
        c = self.config
        if f"{name}.gate.weight" not in self._tensors:
            return self._gated(x, name)
        scores = self._linear(x, f"{name}.gate").sigmoid()
        chosen = (scores + self._tensors.get(f"{name}.e_score_correction_bias", 0)).topk(c.num_experts_per_tok).indices
        weights = scores * torch.zeros_like(scores).scatter(1, chosen, 1)
        weights = c.routed_scaling_factor * weights / weights.sum(1, keepdim=True)
        routed = sum(weights[:, e, None] * self._gated(x, f"{name}.experts.{e}") for e in range(c.n_routed_experts))
        return routed + self._gated(x, f"{name}.shared_experts")

    def _gated(self, x, name):
        inner = F.silu(self._linear(x, f"{name}.gate_proj")) * self._linear(x, f"{name}.up_proj")
        return self._linear(inner, f"{name}.down_proj")

    def _linear(self, x, name):
        return x @ self._tensors[f"{name}.weight"].T

    def _norm(self, x, name):
        return F.rms_norm(x, x.shape[-1:], self._tensors[f"{name}.weight"], self.config.rms_norm_eps)
