"""Logprobs in the three shapes that HTTP clients read. Their lists are lazy: whole, they could take gigabytes."""

from collections.abc import Iterator, Sequence
from typing import Any

from shardline.coordinator.engine.interface import TokenLogprobs
from shardline.coordinator.front.text.tokenizer import Tokenizer

Json = dict[str, Any]

_LEAST_LOGPROB = -9999.0  # JSON has no infinity; OpenAI writes this instead.


class LogprobShapes:
    def __init__(self, tokenizer: Tokenizer | None, names_are_ids: bool = False) -> None:
        self._tokenizer = tokenizer
        self._names_are_ids = names_are_ids

    def name(self, token_id: int) -> str:
        """Names key a map of alternatives, so parts of characters are escaped and not all made U+FFFD."""
        piece = self._tokenizer.token_bytes(token_id) if self._tokenizer and not self._names_are_ids else b""
        try:
            return piece.decode() or f"token_id:{token_id}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)

    def of_completion(self, token_ids: Sequence[int], logprobs: Sequence[TokenLogprobs | None], count: int) -> Json:
        """A prompt's first token has no logprob. As at OpenAI, a token is listed even if not among the likeliest."""
        return {
            "tokens": map(self.name, token_ids),
            "token_logprobs": (entry and _finite(entry.logprob) for entry in logprobs),
            "top_logprobs": (
                entry and {self.name(t): _finite(value) for t, value in (*entry.top[:count], (own, entry.logprob))}
                for own, entry in zip(token_ids, logprobs, strict=True)
            ),
        }

    def of_chat(self, token_ids: Sequence[int], logprobs: Sequence[TokenLogprobs]) -> Json:
        content = (
            {**self._chat_entry(own, entry.logprob), "top_logprobs": [self._chat_entry(*other) for other in entry.top]}
            for own, entry in zip(token_ids, logprobs, strict=True)
        )
        return {"content": content, "refusal": None}

    def of_prompt(
        self, token_ids: Sequence[int], logprobs: Sequence[TokenLogprobs], count: int
    ) -> Iterator[Json | None]:
        """vLLM's `prompt_logprobs`. The prompt's own token comes first, and has a rank only among the likeliest."""
        yield None
        for own, entry in zip(token_ids[1:], logprobs, strict=True):
            ranked: dict[int, tuple[float, int | None]] = {own: (entry.logprob, None)}
            ranked |= {other: (value, rank) for rank, (other, value) in enumerate(entry.top[:count], 1)}
            yield {
                str(token_id): {"logprob": _finite(value), "rank": rank, "decoded_token": self.name(token_id)}
                for token_id, (value, rank) in ranked.items()
            }

    def _chat_entry(self, token_id: int, logprob: float) -> Json:
        piece = list(self._tokenizer.token_bytes(token_id)) if self._tokenizer else None
        return {"token": self.name(token_id), "logprob": _finite(logprob), "bytes": piece}


def _finite(logprob: float) -> float:
    return logprob if logprob > _LEAST_LOGPROB else _LEAST_LOGPROB
