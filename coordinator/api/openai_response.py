"""A reply in OpenAI's shapes."""

import time
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from shardline.coordinator.api.openai_request import OpenAIRequest
from shardline.coordinator.api.reply import Delta, Reply
from shardline.coordinator.interface import TokenLogprobs
from shardline.coordinator.text.tokenizer import Tokenizer

Json = dict[str, Any]

_LEAST_LOGPROB = -9999.0  # JSON has no infinity; OpenAI writes this instead.


class ResponseFormat(ABC):
    """Formats one reply, either whole or as the chunks of a stream in order."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, request: OpenAIRequest, reply: Reply, tokenizer: Tokenizer | None, request_id: str) -> None:
        self._request = request
        self._reply = reply
        self._tokenizer = tokenizer
        has_text = tokenizer is not None and request.generation.detokenize
        self._with_token_ids = request.return_token_ids or not has_text
        self._identity = {
            "id": f"{self.id_prefix}-{request_id}",
            "created": int(time.time()),
            "model": request.model,
        }

    def whole(self, delta: Delta) -> Json:
        choice = self._choice(delta, self._whole_text(delta.text))
        return {**self._identity, "object": self.whole_object, "choices": [choice], "usage": self._usage()}

    def chunk(self, delta: Delta) -> Json:
        choice = self._choice(delta, self._chunk_text(delta.text))
        chunk: Json = {**self._identity, "object": self.chunk_object, "choices": [choice]}
        if self._request.include_usage:
            chunk["usage"] = self._usage() if self._request.continuous_usage else None
        return chunk

    def usage_chunk(self) -> Json:
        return {**self._identity, "object": self.chunk_object, "choices": [], "usage": self._usage()}

    def _choice(self, delta: Delta, text: Json) -> Json:
        logprobs = None if delta.logprobs is None else self._logprobs(delta.token_ids, delta.logprobs)
        choice = {"index": 0, **text, "logprobs": logprobs, "finish_reason": delta.finish_reason}
        if self._with_token_ids:
            choice["token_ids"] = delta.token_ids
        return choice

    def _usage(self) -> Json:
        reply = self._reply
        return {
            "prompt_tokens": reply.prompt_tokens,
            "completion_tokens": reply.completion_tokens,
            "total_tokens": reply.prompt_tokens + reply.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": reply.cached_tokens},
        }

    def _token_name(self, token_id: int) -> str:
        """Names key a map of alternatives, so parts of characters are escaped and not all made U+FFFD."""
        piece = self._tokenizer.token_bytes(token_id) if self._tokenizer else b""
        try:
            return piece.decode() or f"token_id:{token_id}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)

    @abstractmethod
    def _whole_text(self, text: str) -> Json: ...

    @abstractmethod
    def _chunk_text(self, text: str) -> Json: ...

    @abstractmethod
    def _logprobs(self, token_ids: list[int], logprobs: list[TokenLogprobs]) -> Json: ...


class CompletionFormat(ResponseFormat):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"
    _characters = 0  # In the tokens formatted so far.

    def _whole_text(self, text: str) -> Json:
        return {"text": text}

    _chunk_text = _whole_text

    def _logprobs(self, token_ids: list[int], logprobs: list[TokenLogprobs]) -> Json:
        offsets = []
        for token_id in token_ids:
            offsets.append(self._characters)
            self._characters += self._characters_begun(token_id)
        return {
            "tokens": [self._token_name(token_id) for token_id in token_ids],
            "token_logprobs": [_finite(entry.logprob) for entry in logprobs],
            # As at OpenAI, the drawn token is listed even when it is not among the likeliest.
            "top_logprobs": [
                {self._token_name(other): _finite(value) for other, value in (*entry.top, (drawn, entry.logprob))}
                for drawn, entry in zip(token_ids, logprobs, strict=True)
            ],
            "text_offset": offsets,
        }

    def _characters_begun(self, token_id: int) -> int:
        tokenizer = self._tokenizer
        if tokenizer is None or (self._request.generation.skip_special_tokens and token_id in tokenizer.special_ids):
            return 0
        return sum(byte & 0xC0 != 0x80 for byte in tokenizer.token_bytes(token_id))  # 10xxxxxx continues one.


class ChatFormat(ResponseFormat):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    _role_sent = False

    def _whole_text(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    def _chunk_text(self, text: str) -> Json:
        if self._role_sent:
            return {"delta": {"content": text}}
        self._role_sent = True
        return {"delta": {"role": "assistant", "content": text}}

    def _logprobs(self, token_ids: list[int], logprobs: list[TokenLogprobs]) -> Json:
        content = [
            {
                **self._entry(drawn, entry.logprob),
                "top_logprobs": [self._entry(*other) for other in entry.top],
            }
            for drawn, entry in zip(token_ids, logprobs, strict=True)
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token_id: int, logprob: float) -> Json:
        piece = list(self._tokenizer.token_bytes(token_id)) if self._tokenizer else None
        return {"token": self._token_name(token_id), "logprob": _finite(logprob), "bytes": piece}


def _finite(logprob: float) -> float:
    return logprob if logprob > _LEAST_LOGPROB else _LEAST_LOGPROB
