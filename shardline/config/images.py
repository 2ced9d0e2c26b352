"""--limit-mm-per-prompt, in vLLM's forms."""

import re
from collections.abc import Mapping
from typing import Any

from shardline.config.values import parse_object
from shardline.errors import ConfigError

LIMIT_EXAMPLE = '{"image": 4}'
MOST_IMAGES = 999  # vLLM's default.


def read_limits(flag: str, text: str) -> dict[str, Any]:
    """JSON, or as in image=4,video=0."""
    if re.fullmatch(r"\w+=\d{1,9}(,\w+=\d{1,9})*", text):
        return {kind: int(count) for kind, count in (pair.split("=") for pair in text.split(","))}
    return parse_object(flag, text, LIMIT_EXAMPLE)


def parse_image_limit(limits: Mapping[str, Any]) -> int:
    """Video and audio are always refused, so their limits change nothing."""
    count = limits.get("image", MOST_IMAGES)
    if isinstance(count, dict):  # Its other keys size vLLM's warm-up.
        count = count.get("count", MOST_IMAGES)
    if not limits.keys() <= {"image", "video", "audio"} or type(count) is not int or count < 0:
        raise ConfigError(f"--limit-mm-per-prompt is {dict(limits)}; it must be as in '{LIMIT_EXAMPLE}'.")
    return count
