"""Steps and results in the packed form of worker.proto."""

import math
from array import array
from dataclasses import dataclass, field

from shardline.contracts.sampling import MAX_TOP_LOGPROBS
from shardline.coordinator.engine.interface import TokenLogprobs
from shardline.coordinator.scheduling.request import ALL_SCORED, Request
from shardline.v1 import worker_pb2


@dataclass(slots=True)
class StepPlan:
    id: int
    serial: int  # Rises with every plan of any scheduler.
    entries: list[Request] = field(default_factory=list)
    repeat: int = 1
    width: int = 1  # The most tokens that a row can gain in a pass.
    prefill_counts: list[int] = field(default_factory=list)  # Of the last entries; the others decode.
    new_rows: list[worker_pb2.NewRow] = field(default_factory=list)
    new_blocks: list[int] = field(default_factory=list)  # Flat triples (row, index, block).
    copies: list[int] = field(default_factory=list)  # Flat pairs of blocks (from, to).
    snapshots: list[worker_pb2.Snapshot] = field(default_factory=list)
    scorings: dict[Request, worker_pb2.Scoring] = field(default_factory=dict)
    images: worker_pb2.Images | None = None
    # Its attention work, as in StepWork:
    chunk_pairs: int = 0
    decode_keys: int = 0

    @property
    def speculates(self) -> bool:
        return self.width > 1

    @property
    def most_drafts(self) -> int:
        """The most drafts that one row can accept in this step."""
        return self.repeat * (self.width - 1)

    @property
    def token_count(self) -> int:
        """The tokens of one forward pass, besides drafts."""
        return len(self.entries) - len(self.prefill_counts) + sum(self.prefill_counts)


def encode_step(plan: StepPlan) -> worker_pb2.Step:
    token_counts = []
    if plan.token_count > len(plan.entries):
        token_counts = [1] * (len(plan.entries) - len(plan.prefill_counts)) + plan.prefill_counts
    step = worker_pb2.Step(
        id=plan.id,
        new_rows=plan.new_rows,
        new_blocks=array("i", plan.new_blocks).tobytes(),
        rows=array("i", [request.row for request in plan.entries]).tobytes(),
        token_counts=array("i", token_counts).tobytes(),
        repeat=plan.repeat,
        speculate=plan.speculates,
        scorings=list(plan.scorings.values()),
        copies=array("i", plan.copies).tobytes() if plan.copies else None,
        snapshots=plan.snapshots or None,
    )
    if plan.images:
        step.images.CopyFrom(plan.images)  # The constructor would serialise the pixels and parse them again.
    return step


def encode_new_row(request: Request) -> worker_pb2.NewRow:
    sampling = request.sampling
    return worker_pb2.NewRow(
        row=request.row,
        tokens=request.tokens.tobytes(),
        prompt_length=request.prompt_length,
        computed=request.computed,
        min_length=request.prompt_length + sampling.min_tokens,
        max_length=request.max_length,
        stop_token_ids=sampling.stop_token_ids,
        seed=sampling.seed,
        temperature=sampling.temperature,
        top_k=sampling.top_k,
        top_p=sampling.top_p,
        min_p=sampling.min_p,
        repetition_penalty=sampling.repetition_penalty,
        presence_penalty=sampling.presence_penalty,
        frequency_penalty=sampling.frequency_penalty,
        logit_bias=sampling.logit_bias,
        allowed_token_ids=sampling.allowed_token_ids,
        bad_words=[array("i", word).tobytes() for word in sampling.bad_words],
        logprobs=sampling.logprobs,
        matcher=request.matcher,
        adapter_digest=sampling.adapter.digest if sampling.adapter else None,
        adapter_slot=request.adapter_slot,
        second_segment=sampling.second_segment,
        rope_shift=request.rope_shift,
    )


def plan_scoring(plan: StepPlan, request: Request, tokens: int) -> None:
    """Ask for the prompt logprobs that the request lacks in its next `tokens`, before those join the plan."""
    start = max(request.computed, request.first_unscored)
    stop = min(request.computed + tokens, request.prompt_length - 1)
    if start < stop:
        plan.scorings[request] = worker_pb2.Scoring(
            first=plan.token_count + start - request.computed,
            next_tokens=request.tokens[start + 1 : stop + 1].tobytes(),
            alternatives=request.sampling.prompt_logprobs,
        )


def record_scorings(plan: StepPlan, result: worker_pb2.StepResult) -> list[Request]:
    """Store the result's prompt logprobs. Returns the requests whose logits were not finite."""
    table, failed, stop = LogprobTable(result.prompt_logprob_ids, result.prompt_logprobs), [], 0
    for request, scoring in plan.scorings.items():
        start, stop = stop, stop + len(scoring.next_tokens) // 4
        if request.added_in_step > plan.serial:
            continue
        assert request.prompt_logprobs is not None
        found = [table.read(token, scoring.alternatives) for token in range(start, stop)]
        request.prompt_logprobs += found
        scored = len(request.prompt_logprobs)
        request.first_unscored = scored if scored < request.prompt_length - 1 else ALL_SCORED
        if not all(math.isfinite(each.logprob) for each in found):
            failed.append(request)
    return failed


def record_pooled(plan: StepPlan, pooled: bytes) -> None:
    """Only that of a request's last chunk means anything, and the request ends with it."""
    size = len(pooled) // len(plan.entries)
    for index, request in enumerate(plan.entries):
        request.pooled = pooled[index * size : (index + 1) * size]


class LogprobTable:
    """A result's logprobs, unpacked only for the draws that asked for them."""

    def __init__(self, ids: bytes, values: bytes) -> None:
        self._ids, self._values = array("i", ids), array("f", values)

    def read(self, draw: int, alternatives: int) -> TokenLogprobs:
        """`draw` indexes the result's flat tokens."""
        start = draw * (1 + MAX_TOP_LOGPROBS)
        top = slice(start + 1, start + 1 + alternatives)
        return TokenLogprobs(self._values[start], self._ids[top] or (), self._values[top] or ())
