"""The one output path: every API streams a Reply's deltas, or joins them."""

import asyncio
from typing import Self

from shardline.contracts.sampling import Adapter
from shardline.coordinator.front import limits
from shardline.coordinator.front.choice import Choice, Delta, join
from shardline.errors import InvalidRequestError

_DELTAS_AHEAD = 8  # Beyond these, a slow reader's tokens wait in their stream, and come in fewer deltas.
_BACKLOG_TOKENS = 64  # A delta of so many shows that its reader is behind.
_DELTAS_PER_JOIN = 256  # A delta takes ten times the memory of its token.
_OUTCOMES = ("error", "abort", "length", "stop")


class Reply:
    """Use it in a `with` block: leaving the block aborts the choices that are unfinished."""

    def __init__(self, choices: list[Choice]) -> None:
        self.choices = choices
        self.unfinished = len(choices)
        self._prompts = [choice for choice in choices if choice.job.is_first_of_prompt]
        self.prompt_tokens = sum(choice.job.input_tokens for choice in choices)
        self._arrivals: asyncio.Queue[Delta | Exception] | None = None
        self._readers: list[asyncio.Task[None]] = []

    def __enter__(self) -> Self:
        if len(self.choices) > 1:
            self._arrivals = asyncio.Queue(_DELTAS_AHEAD)
            self._readers = [asyncio.create_task(self._forward(choice, self._arrivals)) for choice in self.choices]
        return self

    def __exit__(self, *exc_info: object) -> None:
        for reader in self._readers:
            reader.cancel()
        for choice in self.choices:
            choice.close()

    @property
    def completion_tokens(self) -> int:
        return sum(choice.completion_tokens for choice in self.choices)

    @property
    def reasoning_tokens(self) -> int:
        return sum(choice.job.parser.reasoning_tokens for choice in self.choices if choice.job.parser)

    @property
    def cached_tokens(self) -> int:
        return sum(choice.cached_tokens for choice in self._prompts)

    @property
    def first_token_at(self) -> float:
        return min((choice.first_token_at for choice in self.choices if choice.first_token_at), default=0.0)

    @property
    def outcome(self) -> str:
        """The worst of the choices'."""
        return min((choice.outcome for choice in self.choices), key=_OUTCOMES.index)

    @property
    def adapter(self) -> Adapter | None:
        return self.choices[0].job.sampling.adapter

    async def read(self) -> Delta:
        """Wait for more of any choice. To be called only while some are `unfinished`. One's failure fails them all."""
        delta = await (self.choices[0].read() if self._arrivals is None else self._arrivals.get())
        if isinstance(delta, Exception):
            raise delta
        if delta.logprobs and len(delta.logprobs) >= _BACKLOG_TOKENS:
            self._check_held(sum(choice.unread for choice in self.choices))
        if delta.finish_reason is not None:
            self.unfinished -= 1
        return delta

    async def read_all(self) -> list[Delta]:
        """One delta for each choice, in order."""
        parts: list[list[Delta]] = [[] for _ in self.choices]
        wholes, tokens = {}, 0
        while self.unfinished:
            delta = await self.read()
            (own := parts[delta.index]).append(delta)
            if delta.logprobs:
                self._check_held(tokens := tokens + len(delta.logprobs))
            if delta.finish_reason is not None:  # Not all at the end, which would stall the loop.
                wholes[delta.index] = join(own)
                own.clear()
            elif len(own) == _DELTAS_PER_JOIN and not any(part.calls for part in own):
                own[:] = [join(own)]
        return [wholes[index] for index in range(len(parts))]

    def _check_held(self, tokens: int) -> None:
        """Checked as they come: `max_tokens` would refuse many requests whose replies turn out short."""
        if tokens * (1 + (self.choices[0].job.sampling.logprobs or 0)) > limits.MAX_LOGPROBS:
            message = f"Over {limits.MAX_LOGPROBS} logprobs and alternatives wait to be sent."
            raise InvalidRequestError(f"{message} Stream them and read as they come, or ask for fewer.", "logprobs")

    async def _forward(self, choice: Choice, arrivals: asyncio.Queue[Delta | Exception]) -> None:
        try:
            while (delta := await choice.read()).finish_reason is None:
                await arrivals.put(delta)
            await arrivals.put(delta)
        except Exception as error:
            await arrivals.put(error)
