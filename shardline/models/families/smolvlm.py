"""SmolVLM and Idefics3: Llama beside a SigLIP tower."""

from shardline.checkpoint.config_fields import Fields
from shardline.models.families import llama
from shardline.models.spec import Family, LayerSpec, Names
from shardline.models.towers.siglip import SmolVlmTower, read_smolvlm_tower


def _layer(config: Fields, index: int) -> LayerSpec:
    config.require(text_model_type="llama")
    return llama.FAMILIES[0].layer(config, index)


_IDEFICS3 = Family(
    "Idefics3ForConditionalGeneration", ("idefics3",), _layer,
    names=Names.under("model.text_model"), skipped=SmolVlmTower.modules, tower=read_smolvlm_tower,
)  # fmt: skip
FAMILIES = [_IDEFICS3, _IDEFICS3._replace(architecture="SmolVLMForConditionalGeneration", model_types=("smolvlm",))]
