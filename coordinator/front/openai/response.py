"""A reply in OpenAI's shapes."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import accumulate
from typing import ClassVar

from shardline.coordinator.engine.interface import TokenLogprobs
from shardline.coordinator.front.choice import Delta, new_call_id
from shardline.coordinator.front.json_text import to_json
from shardline.coordinator.front.limits import KEEP_ALIVE_SECONDS
from shardline.coordinator.front.openai.logprobs import Json, LogprobShapes
from shardline.coordinator.front.openai.request import OpenAIRequest
from shardline.coordinator.front.parsing.parsed import ToolCall
from shardline.coordinator.front.reply import Reply
from shardline.coordinator.front.served_model import Job
from shardline.coordinator.front.text.tokenizer import Tokenizer

_PLACEHOLDER = "\0"
_IDS_PER_LOGPROB = 16  # Writing so many token ids costs about as much as writing one logprob.


class ResponseWriter(ABC):
    """Formats one reply, either whole or as the chunks of a stream in order."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, request: OpenAIRequest, reply: Reply, tokenizer: Tokenizer | None, request_id: str) -> None:
        self._request = request
        self._reply = reply
        self._shapes = LogprobShapes(tokenizer, request.reply.return_tokens_as_token_ids)
        self._tokenizer = tokenizer
        self._with_token_ids = request.reply.return_token_ids or tokenizer is None or not request.generation.detokenize
        self._usage_options = usage = request.reply.stream_options
        self._only_text = not (self._with_token_ids or (usage.include_usage and usage.continuous_usage_stats))
        self._begun: set[int] = set()  # Choices.
        self._around_text: dict[int, tuple[str, str, str]] = {}
        self._kept_alive_at = time.monotonic()
        self._identity = {
            "id": f"{self.id_prefix}-{request_id}",
            "created": int(time.time()),
            "model": request.model,
        }

    def whole(self, deltas: list[Delta]) -> Json:
        choices = [self._choice(delta, streamed=False) for delta in deltas]
        return {**self._envelope(self.whole_object, choices), "usage": self._usage()}

    def opening_chunks(self) -> list[Json]:
        """What a stream must send before any delta."""
        return []

    def chunk(self, delta: Delta) -> Json:
        return self._chunk_of(self._choice(delta, streamed=True))

    def text_chunk(self, delta: Delta) -> str | None:
        """The JSON of `chunk`, far faster, if the delta holds only text, as nearly all do. Otherwise None.

        It is empty if there is nothing to send.
        """
        if delta.finish_reason or delta.reasoning or delta.calls or delta.logprobs is not None:
            return None
        if not self._only_text or delta.index not in self._begun:
            return None
        if (around := self._around_text.get(delta.index)) is None:
            example = to_json(self.chunk(Delta(delta.index, [], None, None, text=_PLACEHOLDER)))
            around = self._around_text[delta.index] = example.rpartition(to_json(_PLACEHOLDER))
        if not delta.text:
            if (now := time.monotonic()) - self._kept_alive_at < KEEP_ALIVE_SECONDS:
                return ""
            self._kept_alive_at = now
        return f"{around[0]}{to_json(delta.text)}{around[2]}"

    def usage_chunk(self) -> Json:
        return {**self._envelope(self.chunk_object, []), "usage": self._usage()}

    def weigh(self, delta: Delta) -> int:
        """The cost of formatting a delta, in logprobs."""
        request = self._request
        repeats_prompt = delta.index not in self._begun and (request.reply.return_token_ids or request.generation.echo)
        prompt_tokens = len(self._reply.choices[delta.index].job.prompt) if repeats_prompt else 0
        return delta.logprob_count + (prompt_tokens + len(delta.token_ids)) // _IDS_PER_LOGPROB

    def _chunk_of(self, choice: Json) -> Json:
        chunk = self._envelope(self.chunk_object, [choice])
        if self._usage_options.include_usage:
            chunk["usage"] = self._usage() if self._usage_options.continuous_usage_stats else None
        return chunk

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        return {**self._identity, "object": kind, "choices": choices}

    def _choice(self, delta: Delta, streamed: bool) -> Json:
        first = None if delta.index in self._begun else self._reply.choices[delta.index].job
        self._begun.add(delta.index)
        choice = {"index": delta.index, **self._body(delta, first, streamed), "finish_reason": delta.finish_reason}
        if self._with_token_ids:
            choice["token_ids"] = delta.token_ids
        if first and self._request.reply.return_token_ids:
            choice["prompt_token_ids"] = iter(first.prompt)
        if first and (count := self._request.generation.prompt_logprobs) is not None:
            choice["prompt_logprobs"] = self._shapes.of_prompt(first.prompt, delta.prompt_logprobs or [], count)
        return choice

    def _usage(self) -> Json:
        reply = self._reply
        completion_tokens = reply.completion_tokens
        return {
            "prompt_tokens": reply.prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": reply.prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": reply.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
        }

    @abstractmethod
    def _body(self, delta: Delta, first: Job | None, streamed: bool) -> Json:
        """A choice's text and logprobs. `first` is its job, if this is its first delta."""


class CompletionWriter(ResponseWriter):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, request: OpenAIRequest, reply: Reply, tokenizer: Tokenizer | None, request_id: str) -> None:
        super().__init__(request, reply, tokenizer, request_id)
        self._characters: dict[int, int] = {}  # By choice, in the tokens formatted so far.
        self._at_start: set[int] = set()  # Choices whose next token starts a text.

    def _body(self, delta: Delta, first: Job | None, streamed: bool) -> Json:
        echoed = first if self._request.generation.echo else None
        text = echoed.echo + delta.text if echoed else delta.text
        if delta.logprobs is None:
            return {"text": text, "logprobs": None}
        logprobs: Sequence[TokenLogprobs | None] = delta.logprobs
        token_ids, offsets = delta.token_ids, []
        if echoed:
            token_ids, logprobs = [*echoed.prompt, *token_ids], [None, *(delta.prompt_logprobs or ()), *logprobs]
            offsets, self._characters[delta.index] = self._prompt_offsets(echoed), len(echoed.echo)
        offset, skips_special = self._characters.get(delta.index, 0), self._request.generation.skip_special_tokens
        if first and first.detokenizer and first.detokenizer.starts_text:
            self._at_start.add(delta.index)
        for token_id in delta.token_ids:
            offsets.append(offset)
            piece = self._bytes(token_id, skips_special)
            if piece and self._tokenizer and delta.index in self._at_start:
                self._at_start.remove(delta.index)
                piece = self._tokenizer.first_token_bytes(token_id)
            offset += _characters_begun(piece)
        self._characters[delta.index] = offset
        shape = self._shapes.of_completion(token_ids, logprobs, self._request.generation.logprobs or 0)
        return {"text": text, "logprobs": {**shape, "text_offset": offsets}}

    def _prompt_offsets(self, job: Job) -> list[int]:
        """An added BOS and SentencePiece's added space take no room. They come first, so match from the end."""
        text, lengths = job.echo.encode(), []
        end = len(text)
        for token_id in reversed(job.prompt):
            piece = self._bytes(token_id, skips_special=False)
            if self._tokenizer and not text.endswith(piece, 0, end):
                piece = self._bytes(token_id, skips_special=True) and self._tokenizer.first_token_bytes(token_id)
            lengths.append(_characters_begun(piece))
            end = max(0, end - len(piece))
        return [min(offset, len(job.echo)) for offset in accumulate(reversed(lengths[1:]), initial=0)]

    def _bytes(self, token_id: int, skips_special: bool) -> bytes:
        if self._tokenizer is None or (skips_special and token_id in self._tokenizer.special_ids):
            return b""
        return self._tokenizer.token_bytes(token_id)


class ChatWriter(ResponseWriter):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    _roles_sent = False

    def opening_chunks(self) -> list[Json]:
        """The `openai` client needs choices to begin in order, and their first tokens need not come so."""
        if (n := self._request.generation.n) == 1:
            return []
        self._roles_sent = True
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [self._chunk_of({"index": index, **opening}) for index in range(n)]

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        """A chat has one prompt, so vLLM puts what concerns it beside the choices."""
        about_prompt: Json = {
            name: choice.pop(name)
            for choice in choices
            for name in ("prompt_token_ids", "prompt_logprobs")
            if name in choice
        }
        return {**super()._envelope(kind, choices), **about_prompt}

    def _body(self, delta: Delta, first: Job | None, streamed: bool) -> Json:
        message: Json = {"role": "assistant"} if first and not self._roles_sent else {}
        if not streamed:
            message |= {"content": delta.text or (None if delta.calls else ""), "refusal": None}
        elif delta.text or not (delta.reasoning or delta.calls):
            message["content"] = delta.text
        if delta.reasoning:
            message["reasoning"] = message["reasoning_content"] = delta.reasoning
        if delta.calls:
            message["tool_calls"] = [{"index": c.index, **_call(c)} if streamed else _call(c) for c in delta.calls]
        logprobs = None if delta.logprobs is None else self._shapes.of_chat(delta.token_ids, delta.logprobs)
        return {"delta" if streamed else "message": message, "logprobs": logprobs}


def _call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id or new_call_id(), "type": "function", "function": function}


def _characters_begun(piece: bytes) -> int:
    return sum(byte & 0xC0 != 0x80 for byte in piece)  # 10xxxxxx continues one.
