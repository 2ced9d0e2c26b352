"""Vision towers: from patches to a rank's partial sums of image tokens' embeddings."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from shardline.errors import ConfigError
from shardline.models.towers.gemma4 import Gemma4Tower
from shardline.models.towers.qwen import QwenTower
from shardline.models.towers.siglip import Gemma3Tower, SmolVlmTower
from shardline.worker.layers.context import BuildContext
from shardline.worker.layers.towers.gemma4 import Gemma4Encoder
from shardline.worker.layers.towers.qwen import QwenEncoder
from shardline.worker.layers.towers.siglip import Gemma3Encoder, SmolVlmEncoder
from shardline.worker.layers.towers.vit import Patches

ImageEncoder = Callable[[Patches], Tensor]  # Returns [tokens, Tower.outputs, the text model's hidden size].
_ENCODERS: dict[Any, Callable[..., ImageEncoder]] = {
    SmolVlmTower: SmolVlmEncoder,
    Gemma3Tower: Gemma3Encoder,
    QwenTower: QwenEncoder,
    Gemma4Tower: Gemma4Encoder,
}


def build_encoder(build: BuildContext) -> ImageEncoder:
    tower, stored = build.spec.tower, build.weights.inventory.stored
    assert tower is not None
    if stored and not any(name.removeprefix("model.").startswith(f"{tower.modules[0]}.") for name in stored):
        raise ConfigError(
            f"config.json describes a vision tower, but the checkpoint has no '{tower.modules[0]}' tensors. "
            "Pass --language-model-only."
        )
    return _ENCODERS[type(tower)](build, tower)
