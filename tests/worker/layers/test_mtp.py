"""A wrong draft head would only lower the acceptance rate, so its logits are compared with a reference's."""

import json

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from transformers.modeling_layers import MtpLayer

from shardline.config.speculation import parse_speculation
from shardline.errors import ConfigError
from tests.checkpoints import DRAFT_FOLDER, DRAFTING_FAMILIES, edit_tensors, load_reference, save_random_checkpoint
from tests.e2e.reference import LOGPROB_TOLERANCE
from tests.worker.threaded_gang import TOKENS, ThreadedGang, batches, cache_size

HEAD = "model.layers.3."
NEXT_TOKENS = TOKENS.roll(-1)


def draft_logprobs(gang: ThreadedGang, depth: int = 1) -> torch.Tensor:
    """Of the last chunk of TOKENS. Each of `depth` passes takes the state that the one before chained."""

    def logits(model):
        draft, steps = model.draft, batches(TOKENS, 24)
        *caches, cache = (each.new_cache(*cache_size(TOKENS)) for each in (*model.attentions, draft.attention))
        early, state = (model.forward(model.embedding(batch.token_ids), batch, caches) for batch in steps)
        draft.attend(NEXT_TOKENS[:24], early, steps[0], cache)
        for _ in range(depth):
            out, state = draft.forward(NEXT_TOKENS[24:], state, steps[1], cache)
        return draft.head.logits(out)

    return gang.join_logits(logits)


def inputs_of_the_head(folder) -> tuple[dict, torch.Tensor, torch.Tensor]:
    """Its tensors, the next tokens' embeddings and the model's last hidden states."""
    head = {name.removeprefix(HEAD): tensor for name, tensor in load_file(folder / "model.safetensors").items()}
    embedded = head["embed_tokens.weight"][NEXT_TOKENS]
    embedded[0] = 0
    return head, embedded[None], load_reference(folder)(TOKENS[None], output_hidden_states=True).hidden_states[-1]


@pytest.mark.parametrize("family", DRAFTING_FAMILIES)
@torch.no_grad()
def test_draft_logits_match_a_plain_reference(tmp_path, family):
    folder = save_random_checkpoint(tmp_path, family, draft=True)
    (head, embedded, hidden), block = inputs_of_the_head(folder), load_reference(folder / DRAFT_FOLDER)
    unnormed = []
    if family.startswith("glm4"):  # These chain the state from before the last norm.
        block.model.norm.register_forward_pre_hook(lambda _, inputs: unnormed.append(inputs[0]))
    gangs = [ThreadedGang(folder, *sharding, drafts=True) for sharding in ((1, None), (2, "linear"), (3, None))]
    for depth in (1, 2):
        normed = (
            F.rms_norm(x, x.shape[-1:], head[f"{norm}.weight"], block.config.rms_norm_eps)
            for x, norm in ((embedded, "enorm"), (hidden, "hnorm"))
        )
        out = block(inputs_embeds=torch.cat([*normed], 2) @ head["eh_proj.weight"].T, output_hidden_states=True)
        for gang in gangs:
            assert (draft_logprobs(gang, depth) - out.logits[0, 24:].log_softmax(1)).abs().max() <= LOGPROB_TOLERANCE
        hidden = torch.cat([hidden[:, :24], (unnormed or out.hidden_states)[-1][:, 24:]], 1)


@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe"])
@torch.no_grad()
def test_draft_logits_match_the_mtp_layer_of_transformers(tmp_path, family):
    folder = save_random_checkpoint(tmp_path, family, draft=True)
    (head, embedded, hidden), alone = inputs_of_the_head(folder), load_reference(folder / DRAFT_FOLDER)
    layer = MtpLayer(alone.config, lambda *_: alone.model.layers[0], type(alone.model.norm), 0)
    own = {f"{name}.weight": head[f"{name}.weight"] for name in ("enorm", "hnorm", "eh_proj")}
    layer.load_state_dict(own | {"post_norm.weight": head["shared_head.norm.weight"]}, strict=False)
    positions = 1 + torch.arange(len(TOKENS))[None]
    out = layer(embedded, hidden, alone.model.rotary_emb(hidden, positions), None, positions, None)
    expected = alone.lm_head(out)[0, 24:].log_softmax(1)
    assert (draft_logprobs(ThreadedGang(folder, drafts=True)) - expected).abs().max() <= LOGPROB_TOLERANCE


def test_a_head_without_its_own_embedding_and_head_shares_the_models(tmp_path):
    folder = save_random_checkpoint(tmp_path, "glm_moe_dsa", draft=True)
    copies = {
        f"{HEAD}embed_tokens.weight": "model.embed_tokens.weight",
        f"{HEAD}shared_head.head.weight": "lm_head.weight",
    }
    edit_tensors(folder, lambda tensors: tensors.update({own: tensors[main].clone() for own, main in copies.items()}))
    copied = ThreadedGang(folder, drafts=True)
    expected = draft_logprobs(copied)
    edit_tensors(folder, lambda tensors: [tensors.pop(own) for own in copies])
    shared = ThreadedGang(folder, drafts=True)
    assert torch.equal(draft_logprobs(shared), expected)
    assert copied.weights[0].bytes - shared.weights[0].bytes == 2 * 1000 * 96 * 4
    assert ThreadedGang(folder).models[0].draft is None


def test_a_checkpoint_that_lacks_its_head_is_refused_with_another_way_to_draft(tmp_path):
    with pytest.raises(ConfigError, match=r"no multi-token-prediction head.*layers\.3\.eh_proj") as refusal:
        ThreadedGang(save_random_checkpoint(tmp_path, "deepseek_v3"), drafts=True)
    advised = json.loads(str(refusal.value).split("'")[-2])
    assert parse_speculation(advised, dummy_weights=False).method == "ngram"
