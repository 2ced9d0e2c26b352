"""Kimi K2.5 to K2.7: DeepSeek-V3 beside a vision tower. Kimi K2 itself is released as a DeepSeek-V3."""

from shardline.models.families.deepseek import V3_DEFAULTS, v3_layer
from shardline.models.spec import OUTER_TEXT_MODEL, Family

FAMILIES = [
    Family(
        "KimiK25ForConditionalGeneration", ("kimi_k25",), v3_layer, V3_DEFAULTS,
        aliases=("Kimi_K25ForConditionalGeneration",),  # As transformers saves it.
        names=OUTER_TEXT_MODEL, skipped=("vision_tower", "mm_projector"), tool_syntax="kimi_k2",
    ),
]  # fmt: skip
