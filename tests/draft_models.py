"""Random DFlash and EAGLE-3 checkpoints as they are released, and plain references for their logits."""

import json
import math
from functools import cache
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from tests.checkpoints import load_reference

HEADS, KV_HEADS, HEAD_DIM, WIDTH, EPS, THETA, MASK = 6, 2, 32, 136, 1e-5, 500.0, 3


def save_draft(folder: Path, target: Path, method: str, *, speculators=False, vocab=None, **options) -> Path:
    """`vocab` is that of a head of its own. `options` go to the config."""
    of = json.loads((target / "config.json").read_text())
    of = of.get("text_config", of)
    hidden, layers, whole = of["hidden_size"], of["num_hidden_layers"], of["vocab_size"]
    is_dflash, taps = method == "dflash", options.pop("taps", [1, layers - 1])
    layer = {
        "model_type": "qwen3" if is_dflash and not speculators else "llama",
        "hidden_size": hidden,
        "vocab_size": whole,
        "num_hidden_layers": 1 + is_dflash,
        "intermediate_size": WIDTH,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "head_dim": HEAD_DIM,
        "rms_norm_eps": EPS,
        "rope_theta": THETA,
        "max_position_embeddings": 16,  # Releases often give less than their target's.
        "attention_bias": options.pop("bias", False),
    }
    if window := options.pop("window", None):
        layer |= {"sliding_window": window, "layer_types": ["sliding_attention", "full_attention"]}
    config = {"draft_vocab_size": vocab} | options
    if not is_dflash:
        config["eagle_aux_hidden_state_layer_ids"] = taps
    elif speculators:
        config |= {"block_size": 16, "mask_token_id": MASK, "aux_hidden_state_layer_ids": taps}
    else:
        own = {"mask_token_id": MASK, "target_layer_ids": [tap - 1 for tap in taps]}
        config |= {"block_size": 16, "num_target_layers": layers, "dflash_config": own}
    if speculators:
        config |= {"speculators_model_type": method, "transformer_layer_config": layer}
    else:
        config |= layer | {"architectures": ["DFlashDraftModel" if is_dflash else "LlamaForCausalLMEagle3"]}

    inputs = hidden if is_dflash else 2 * hidden
    shapes = {"fc": (hidden, len(taps) * hidden), "norm": (hidden,)}
    prefixes = ["layers.0", "layers.1"] if is_dflash else ["layers.0" if speculators else "midlayer"]
    for prefix in prefixes:
        own = {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
        own |= {"mlp.gate_proj": (WIDTH, hidden), "mlp.up_proj": (WIDTH, hidden), "mlp.down_proj": (hidden, WIDTH)}
        own |= {"self_attn.q_proj": (HEADS * HEAD_DIM, inputs), "self_attn.o_proj": (hidden, HEADS * HEAD_DIM)}
        own |= {f"self_attn.{name}_proj": (KV_HEADS * HEAD_DIM, inputs) for name in "kv"}
        own |= {f"self_attn.{name}_norm": (HEAD_DIM,) for name in "qk"} if is_dflash else {"hidden_norm": (hidden,)}
        shapes |= {f"{prefix}.{name}": shape for name, shape in own.items()}
    shapes |= {"hidden_norm": (hidden,)} if is_dflash else {}
    shapes |= {"lm_head": (vocab or whole, hidden)} if vocab or not is_dflash else {}
    shapes |= {"embed_tokens": (whole, hidden)} if speculators else {}
    shapes |= {"input_norm": (len(taps) * hidden,)} if options.get("norm_before_fc") else {}
    shapes |= {f"fc_norm.{index}": (hidden,) for index in range(len(taps) * options.get("fc_norm", 0))}
    generator, tensors = torch.Generator().manual_seed(1), {}
    for name, shape in shapes.items():
        noise = torch.randn(shape, generator=generator)
        tensors[f"{name}.weight"] = 0.1 * noise if len(shape) == 2 else 1 + 0.3 * noise
        if layer["attention_bias"] and "self_attn" in name and len(shape) == 2:
            tensors[f"{name}.bias"] = 0.3 * torch.randn(shape[0], generator=generator)
    if vocab:  # With ids 5 and 6, which tests favour.
        others = [token for token in torch.randperm(whole, generator=generator).tolist() if token not in (5, 6)]
        ids = torch.tensor(sorted([5, 6, *others[: vocab - 2]]))
        tensors |= {"d2t": ids - torch.arange(vocab), "t2d": torch.isin(torch.arange(whole), ids)}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return folder


def drafting(folder: Path, drafts: int, method: str | None = None) -> dict:
    """Without a `method`, the folder's name must give it."""
    return {"method": method, "model": str(folder), "num_speculative_tokens": drafts}


class PlainDraft:
    """The equations, over all positions each time. The target is transformers' model."""

    def __init__(self, folder: Path, target: Path):
        self.config, self.tensors = (
            json.loads((folder / "config.json").read_text()),
            load_file(folder / "model.safetensors"),
        )
        self.target, self.speculators = _target(target), "speculators_model_type" in self.config
        self.layer = self.config.get("transformer_layer_config", self.config)

    @torch.no_grad()
    def logits(self, tokens: list[int], drafts: list[int]) -> torch.Tensor:
        """[drafts, vocab]: those from which each of the drafts after `tokens` is drawn."""
        return (self._dflash if "hidden_norm.weight" in self.tensors else self._eagle3)(tokens, drafts)

    def features(self, tokens: list[int], taps: list[int]) -> list[torch.Tensor]:
        inner, inputs = self.target.model, []
        hooks = [
            module.register_forward_pre_hook(lambda _, args: inputs.append(args[0][0].clone()))
            for module in (*inner.layers, inner.norm)
        ]
        inner(torch.tensor([tokens]), use_cache=False)
        for hook in hooks:
            hook.remove()
        return [inputs[tap] for tap in taps]

    def _dflash(self, tokens, drafts):
        taps = self.config.get("aux_hidden_state_layer_ids")
        taps = taps or [layer + 1 for layer in self.config["dflash_config"]["target_layer_ids"]]
        context = self._norm("hidden_norm", self._linear("fc", torch.cat(self.features(tokens[:-1], taps), 1)))
        x = self._embed([tokens[-1], *[MASK] * len(drafts)])
        keys = torch.arange(len(context) + len(x))
        behind = keys[len(context) :, None] - keys
        for index, kind in enumerate(self.layer.get("layer_types", ["full_attention"] * 2)):
            visible = torch.ones_like(behind, dtype=torch.bool)
            if kind == "sliding_attention" and not self.speculators:
                visible = (behind >= 0) & (behind < self.layer["sliding_window"])
            elif kind == "sliding_attention":  # The whole block has the window of its last token.
                visible = (behind[-1:] < self.layer["sliding_window"]).expand_as(behind)
            normed = self._norm(f"layers.{index}.input_layernorm", x)
            x = x + self._attention(f"layers.{index}.self_attn", normed, torch.cat([context, normed]), visible)
            x = x + self._mlp(f"layers.{index}", x)
        return self._head(self._norm("norm", x[1:]))

    def _eagle3(self, tokens, drafts):
        config, prefix = self.config, "layers.0" if self.speculators else "midlayer"
        features = self.features(tokens[:-1], config["eagle_aux_hidden_state_layer_ids"])
        if config.get("fc_norm"):
            features = [self._norm(f"fc_norm.{index}", each) for index, each in enumerate(features)]
        joined = torch.cat(features, 1)
        states = self._linear("fc", self._norm("input_norm", joined) if config.get("norm_before_fc") else joined)
        outputs = []
        for _ in drafts:
            embedded = self._embed((tokens + drafts)[1 : 1 + len(states)])
            normed = self._norm(f"{prefix}.hidden_norm", states)
            both = torch.cat([self._norm(f"{prefix}.input_layernorm", embedded), normed], 1)
            x = normed if config.get("norm_before_residual", self.speculators) else states
            x = x + self._attention(f"{prefix}.self_attn", both, both, torch.ones(len(x), len(x)).tril().bool())
            x = (x + self._mlp(prefix, x))[-1:]
            outputs.append(self._norm("norm", x))
            states = torch.cat([states, outputs[-1] if config.get("norm_output") else x])
        return self._head(torch.cat(outputs))

    def _attention(self, name, queries, sources, visible):
        """The queries have the last positions of the sources."""
        q, k, v = (
            self._linear(f"{name}.{kind}_proj", x).unflatten(1, (-1, HEAD_DIM)).transpose(0, 1)
            for kind, x in zip("qkv", (queries, sources, sources), strict=True)
        )
        if f"{name}.q_norm.weight" in self.tensors:
            q, k = self._norm(f"{name}.q_norm", q), self._norm(f"{name}.k_norm", k)
        angles = torch.arange(len(sources))[:, None] * THETA ** (-torch.arange(0, HEAD_DIM, 2) / HEAD_DIM)
        q, k = (torch.complex(*x.chunk(2, 2)) * torch.exp(1j * angles[-x.shape[1] :]) for x in (q, k))
        k, v = (x.repeat_interleave(HEADS // KV_HEADS, 0) for x in (k, v))
        scores = (q @ k.conj().mT).real.masked_fill(~visible, -math.inf) / HEAD_DIM**0.5
        return self._linear(f"{name}.o_proj", (scores.softmax(2) @ v).transpose(0, 1).flatten(1))

    def _mlp(self, layer, x):
        x = self._norm(f"{layer}.post_attention_layernorm", x)
        gate, up = (self._linear(f"{layer}.mlp.{name}_proj", x) for name in ("gate", "up"))
        return self._linear(f"{layer}.mlp.down_proj", F.silu(gate) * up)

    def _embed(self, tokens):
        own, ids = self.tensors.get("embed_tokens.weight"), torch.tensor(tokens)
        return self.target.get_input_embeddings()(ids) if own is None else own[ids]

    def _head(self, x):
        logits = self._linear("lm_head", x) if "lm_head.weight" in self.tensors else self.target.lm_head(x)
        if (offsets := self.tensors.get("d2t")) is None:
            return logits
        whole = torch.full((len(x), self.layer["vocab_size"]), -math.inf)
        whole[:, torch.arange(len(offsets)) + offsets] = logits
        return whole

    def _linear(self, name, x):
        return F.linear(x, self.tensors[f"{name}.weight"], self.tensors.get(f"{name}.bias"))

    def _norm(self, name, x):
        return F.rms_norm(x, x.shape[-1:], self.tensors[f"{name}.weight"], EPS)


_target = cache(load_reference)
