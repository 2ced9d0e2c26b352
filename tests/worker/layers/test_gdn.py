from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file
from transformers import Qwen3_5TextConfig, Qwen3NextConfig
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextGatedDeltaNet

from shardline.checkpoint.config_fields import Fields
from shardline.checkpoint.inventory import Inventory
from shardline.config.cache_groups import CacheGroups
from shardline.errors import ConfigError
from shardline.kernels.layouts import Output, StateCache
from shardline.kernels.ops import Ops
from shardline.models.gdn import read_gdn
from shardline.models.sharding import Shard
from shardline.models.sublayer import Scope
from shardline.worker.layers.gdn import GdnLayer
from shardline.worker.layers.residual import HiddenStates
from shardline.worker.loading.weights import Weights
from tests.worker.threaded_gang import CPU, batches

HIDDEN, BLOCK_ROWS = 40, 7
SIZES = {
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 20,
    "linear_conv_kernel_dim": 4,
}


def run_rank(folder, spec, shard, x, chunk):
    weights = Weights(CPU, torch.float32, Inventory(folder))
    scope = Scope("", shard, weights.inventory, HIDDEN, 0, 1e-6, 1, zero_centred_norms=True)
    build, already_normed = SimpleNamespace(ops=Ops(), weights=weights), lambda states: (states.x, states.x, None)
    layer = GdnLayer(build, spec, scope, already_normed, Output.WHOLE)
    weights.load(lambda *_: None)
    rows, width, _ = spec.state_shape(scope)
    steps = batches(torch.zeros(len(x)), chunk, CacheGroups(state_blocks=-(-rows // BLOCK_ROWS)))
    cache = StateCache(torch.full((rows + 8, BLOCK_ROWS * width), torch.nan), BLOCK_ROWS, 0, torch.empty(0))
    return torch.cat([layer(HiddenStates(x[batch.positions]), batch, cache).x for batch in steps])


@pytest.mark.parametrize(("ranks", "chunk"), [(1, 1), (2, 2), (4, 29)])  # The fourth rank holds no head.
@pytest.mark.parametrize("grouped", [False, True], ids=["Qwen3.5", "Qwen3-Next"])
@torch.no_grad()
def test_the_ranks_add_up_to_transformers_layer(tmp_path, grouped, ranks, chunk):
    torch.manual_seed(0)
    config, module = (Qwen3NextConfig, Qwen3NextGatedDeltaNet) if grouped else (Qwen3_5TextConfig, Qwen3_5GatedDeltaNet)
    theirs, x = module(config(hidden_size=HIDDEN, **SIZES), 0), torch.randn(70, HIDDEN)
    for parameter in theirs.parameters():
        parameter.normal_(0, 0.4)
    theirs.A_log -= 2  # So that the state lasts for many tokens.
    save_file(theirs.state_dict(prefix="linear_attn."), tmp_path / "model.safetensors")
    spec = read_gdn(Fields(SIZES, "config.json"), grouped)
    ours = sum(run_rank(tmp_path, spec, Shard(rank, ranks, range(0), None, 1), x, chunk) for rank in range(ranks))
    torch.testing.assert_close(ours, theirs(x[None])[0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("key", "value"), [("linear_num_key_heads", 4), ("output_gate_type", "sigmoid")])
def test_what_the_layer_cannot_compute_is_refused_by_name(key, value):
    with pytest.raises(ConfigError, match=f"'{key}' in config.json is {value!r}"):
        read_gdn(Fields(SIZES | {key: value}, "config.json"))
