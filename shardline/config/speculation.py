"""What --speculative-config asks for."""

import json
from dataclasses import dataclass
from typing import Any, Literal

from shardline.errors import ConfigError

Method = Literal["mtp", "ngram", "suffix", "dflash", "eagle3"]

MAX_DRAFTS = 15
_FEW_DRAFTS = 5  # The most for an MTP head and n-grams, which are seldom right for longer.
REPLY_TOKENS = 2**20  # Of the earlier replies that suffix lookup keeps. A power of two.
_MAX_LOOKUP = 64
_DEFAULT_LOOKUP = 5
_MOST_VERIFIED_TOKENS = 256  # A larger step is bound by arithmetic, so drafts no longer come cheap.
_DRAFTS_KEY = "num_speculative_tokens"
_MODEL_KEYS = ("model", "revision", "quantization")
_KEYS: dict[Method, tuple[str, ...]] = {
    "mtp": (),
    "ngram": ("prompt_lookup_min", "prompt_lookup_max"),
    "suffix": tuple(f"suffix_decoding_max_{name}" for name in ("tree_depth", "cached_requests", "spec_factor")),
    "dflash": _MODEL_KEYS,
    "eagle3": _MODEL_KEYS,
}
# Taken, but never advised: one is for benchmarks, and the others are vLLM's and have no effect here.
_QUIET_MODEL_KEYS = ("forced_acceptance", "draft_tensor_parallel_size", "max_model_len", "attention_backend")
_QUIET_KEYS = {
    "mtp": ("forced_acceptance",),
    "suffix": ("suffix_decoding_min_token_prob",),
    "dflash": _QUIET_MODEL_KEYS,
    "eagle3": _QUIET_MODEL_KEYS,
}
_USUAL_DRAFTS = {"dflash": 15, "eagle3": 3}
NGRAM_EXAMPLE = """--speculative-config '{"method":"ngram","num_speculative_tokens":3}'"""


@dataclass(frozen=True)
class Speculation:
    method: Method
    drafts: int  # The most for one row in one pass.
    lookup: range = range(0)  # The lengths of the n-grams to look for.
    forced_acceptance: float | None = None  # The share of drafts to keep, right or not. For benchmarks.
    # Of a draft model, as the flags of these names are of the target.
    model: str | None = None
    revision: str | None = None
    quantization: str | None = None
    # Of suffix lookup.
    most_replies: int = 0
    spec_factor: float = 1.0  # The most drafts for each token of a match.

    @property
    def lookahead(self) -> int:
        """How many tokens after a position its KV depends on. An MTP head and EAGLE-3 read the next."""
        return int(self.method in ("mtp", "eagle3"))

    @property
    def draft_slots(self) -> int:
        """The KV slots that drafting writes past a row's end. A head takes one for each draft but the last."""
        return self.width if self.method == "dflash" else self.lookahead * (self.drafts - 1)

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
    method = _take_method(given)
    if unknown := [key for key in given if key not in (_DRAFTS_KEY, *_KEYS[method], *_QUIET_KEYS.get(method, ()))]:
        raise ConfigError(
            f"--speculative-config has {json.dumps(unknown[0])}, which {method} does not take. "
            f"Keep only {', '.join(('method', _DRAFTS_KEY, *_KEYS[method]))}."
        )
    if method == "ngram":
        least, most = (_take_count(given, key, _MAX_LOOKUP) for key in _KEYS["ngram"])
        least = least or most or _DEFAULT_LOOKUP
        most = most or least
        if least > most:
            raise ConfigError(f"In --speculative-config, prompt_lookup_min is {least}; it must be at most {most}.")
        if (drafts := _take_count(given, _DRAFTS_KEY, _FEW_DRAFTS)) is None:
            raise ConfigError(f"--speculative-config lacks {_DRAFTS_KEY}, as in {NGRAM_EXAMPLE}")
        return Speculation("ngram", drafts, range(least, most + 1))
    if method == "suffix":
        return _parse_suffix(given)
    forced = _take_acceptance(given, dummy_weights)
    if method == "mtp":
        return Speculation("mtp", _take_count(given, _DRAFTS_KEY, _FEW_DRAFTS) or 1, forced_acceptance=forced)
    drafts = _take_count(given, _DRAFTS_KEY, MAX_DRAFTS)
    model, revision, quantization = (_take_text(given, key) for key in _MODEL_KEYS)
    if not (drafts and model):
        example = {"method": method, "model": model or "NAME_OR_FOLDER", _DRAFTS_KEY: drafts or _USUAL_DRAFTS[method]}
        raise ConfigError(
            f"--speculative-config lacks {_DRAFTS_KEY if model else 'model'}, as in {json.dumps(example)}"
        )
    if quantization not in (None, "fp8"):
        raise ConfigError(
            f"In --speculative-config, quantization is {json.dumps(quantization)}; it must be fp8. Leave it out for a "
            "checkpoint that is already quantised."
        )
    return Speculation(method, drafts, range(0), forced, model, revision, quantization)


def _parse_suffix(given: dict[str, Any]) -> Speculation:
    """With vLLM's defaults, except for the drafts: here a pass pays for all that it could have."""
    depth_key, replies_key, factor_key = _KEYS["suffix"]
    drafts, depth = _take_count(given, _DRAFTS_KEY, _MAX_LOOKUP) or 7, _take_count(given, depth_key, _MAX_LOOKUP) or 24
    replies = _take_count(given, replies_key, 10**9, least=0)
    if type(factor := given.get(factor_key, 1)) not in (int, float) or not 0 < factor <= _MAX_LOOKUP:
        raise ConfigError(
            f"In --speculative-config, {factor_key} is {json.dumps(factor)}; "
            f"it must be above 0 and at most {_MAX_LOOKUP}."
        )
    replies = 10_000 if replies is None else replies
    return Speculation("suffix", min(drafts, MAX_DRAFTS), range(1, depth + 1), most_replies=replies, spec_factor=factor)


def _take_method(given: dict[str, Any]) -> Method:
    """Without one, the draft model's name may give it, as in vLLM."""
    named = [each for each in _USUAL_DRAFTS if each in str(given.get("model")).lower()]
    method = given.pop("method", named[0] if len(named) == 1 else None)
    if isinstance(method, str) and method.endswith("_mtp"):  # vLLM once had a name for each family.
        return "mtp"
    for each in _KEYS:
        if method == each:
            return each
    found = "names no method" if method is None else f"has the method {json.dumps(method)}"
    raise ConfigError(
        f"--speculative-config {found}. Use mtp, for a checkpoint with its own draft head; dflash or eagle3, with a "
        f"draft model; or suffix or ngram, for any model: {NGRAM_EXAMPLE}"
    )


def _take_text(given: dict[str, Any], key: str) -> str | None:
    value = given.pop(key, None)
    if value is None or (isinstance(value, str) and value.strip()):
        return value
    raise ConfigError(f"In --speculative-config, {key} is {json.dumps(value)}; it must be text, and not empty.")


def _take_count(given: dict[str, Any], key: str, most: int, least: int = 1) -> int | None:
    value = given.pop(key, None)
    if value is None or (type(value) is int and least <= value <= most):
        return value
    raise ConfigError(
        f"In --speculative-config, {key} is {json.dumps(value)}; it must be a whole number from {least} to {most}."
    )


def _take_acceptance(given: dict[str, Any], dummy_weights: bool) -> float | None:
    value = given.pop("forced_acceptance", None)
    if value is None:
        return None
    if not dummy_weights:
        raise ConfigError(
            "Forcing acceptance would corrupt a real model's output. It is only for `shardline bench`, "
            "or for `serve` with --load-format dummy."
        )
    if type(value) not in (int, float) or not 0 <= value <= 1:
        raise ConfigError(f"The forced acceptance is {json.dumps(value)}; it must be from 0 to 1, such as 0.7.")
    return float(value)
