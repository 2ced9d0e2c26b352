"""What --speculative-config asks for."""

import json
from dataclasses import dataclass
from typing import Any, Literal

from shardline.errors import ConfigError

MAX_DRAFTS = 5
_MAX_LOOKUP = 64
_DEFAULT_LOOKUP = 5
_MOST_VERIFIED_TOKENS = 256  # A larger step is bound by arithmetic, so drafts no longer come cheap.
_LOOKUP_KEYS = ("prompt_lookup_min", "prompt_lookup_max")
NGRAM_EXAMPLE = """--speculative-config '{"method":"ngram","num_speculative_tokens":3}'"""


@dataclass(frozen=True)
class Speculation:
    method: Literal["mtp", "ngram"]
    drafts: int  # The most for one row in one pass.
    lookup: range = range(0)  # The lengths of the n-grams to look for.
    forced_acceptance: float | None = None  # The share of drafts to keep, right or not. For benchmarks.

    @property
    def lookahead(self) -> int:
        """How many tokens after a position its KV depends on. An MTP head reads the next."""
        return int(self.method == "mtp")

    @property
    def draft_slots(self) -> int:
        """The KV slots that drafting writes past a row's end. An MTP head takes one for each draft but the last."""
        return self.drafts - 1 if self.method == "mtp" else 0

    @property
    def width(self) -> int:
        """The most tokens that a row computes, and gains, in one pass."""
        return self.drafts + 1

    @property
    def forced_chance(self) -> float | None:
        """The probability of accepting a draft after all before it, such that the mean is `forced_acceptance`."""
        if self.forced_acceptance is None:
            return None
        low, high = 0.0, 1.0
        for _ in range(30):
            chance = (low + high) / 2
            kept = sum(chance**place for place in range(1, self.width))
            low, high = (chance, high) if kept <= self.forced_acceptance * self.drafts else (low, chance)
        return low

    def most_rows(self, max_rows: int, max_step_tokens: int) -> int:
        """The largest batch that is still decoded speculatively."""
        return min(max_rows, min(max_step_tokens, _MOST_VERIFIED_TOKENS) // self.width)

    def check_model(self, architecture: str, draft_layers: int) -> None:
        if self.method == "mtp" and not draft_layers:
            raise ConfigError(
                f"--speculative-config asks for mtp, but this {architecture} has no multi-token-prediction head "
                f"(num_nextn_predict_layers). N-gram lookup works with any model: {NGRAM_EXAMPLE}"
            )


def parse_speculation(config: dict[str, Any], dummy_weights: bool) -> Speculation | None:
    given = {key: value for key, value in config.items() if value is not None}
    if not given:
        return None
    method = given.pop("method", None)
    if method == "ngram":
        least, most = (_take_count(given, key, _MAX_LOOKUP) for key in _LOOKUP_KEYS)
        least = least or most or _DEFAULT_LOOKUP
        most = most or least
        if least > most:
            raise ConfigError(f"In --speculative-config, prompt_lookup_min is {least}; it must be at most {most}.")
        if (drafts := _take_count(given, "num_speculative_tokens", MAX_DRAFTS)) is None:
            raise ConfigError(f"--speculative-config lacks num_speculative_tokens, as in {NGRAM_EXAMPLE}")
        speculation = Speculation("ngram", drafts, range(least, most + 1))
    elif isinstance(method, str) and method.rpartition("_")[2] == "mtp":  # vLLM once had a name for each family.
        drafts = _take_count(given, "num_speculative_tokens", MAX_DRAFTS) or 1
        speculation = Speculation("mtp", drafts, forced_acceptance=_take_acceptance(given, dummy_weights))
    else:
        found = "names no method" if method is None else f"has the method {json.dumps(method)}"
        raise ConfigError(
            f"--speculative-config {found}. Use mtp, for a checkpoint with its own draft head, or ngram, "
            f"for any model: {NGRAM_EXAMPLE}"
        )
    if given:
        known = ", ".join(("method", "num_speculative_tokens", *(_LOOKUP_KEYS if method == "ngram" else ())))
        raise ConfigError(
            f"--speculative-config has {json.dumps(next(iter(given)))}, which {speculation.method} does not take. "
            f"Keep only {known}."
        )
    return speculation


def _take_count(given: dict[str, Any], key: str, most: int) -> int | None:
    value = given.pop(key, None)
    if value is None or (type(value) is int and 1 <= value <= most):
        return value
    raise ConfigError(
        f"In --speculative-config, {key} is {json.dumps(value)}; it must be a whole number from 1 to {most}."
    )


def _take_acceptance(given: dict[str, Any], dummy_weights: bool) -> float | None:
    value = given.pop("forced_acceptance", None)
    if value is None:
        return None
    if not dummy_weights:
        raise ConfigError(
            "Forcing acceptance would corrupt a real model's output. It is only for `shardline bench`, "
            "with its random weights."
        )
    if type(value) not in (int, float) or not 0 <= value <= 1:
        raise ConfigError(f"The forced acceptance is {json.dumps(value)}; it must be from 0 to 1, such as 0.7.")
    return float(value)
