"""Planning for pipeline stages: each step is a microbatch, and enough of them are in flight to keep all stages busy.

A row cannot decode again until its last step has left the last stage, so the rows take turns. A step that is longer
than those around it holds up each stage in turn, so prompts are spread evenly over the steps.
"""

import math
from collections.abc import Sequence

from shardline.coordinator.scheduling.messages import StepPlan
from shardline.coordinator.scheduling.pacing import Pacer
from shardline.coordinator.scheduling.request import Request
from shardline.coordinator.scheduling.step_cost import StepCost, StepWork

_PROMPT_ROUNDS = 8  # The waiting prompts are spread over at most this many rounds, of a step for each stage.
_LEAST_CHUNK = 32


class Microbatches(Pacer):
    def __init__(self, stages: int, cost: StepCost) -> None:
        super().__init__()
        self._stages, self._cost = stages, cost
        self._draws: dict[Request, tuple[int, int]] = {}  # The ids of each running request's last two steps that drew.
        self._recorded = self._awaited = 0  # Step ids.
        self._chunk_tokens = 0.0

    def observe(self, plan: StepPlan, busy_seconds: float) -> None:
        super().observe(plan, busy_seconds)
        self._recorded = plan.id

    def decode_repeat(self) -> int:
        return 1

    def wants_step(self, in_flight: Sequence[StepPlan]) -> bool:
        """The later stages hold a step each, and the first has what a gang of one stage would."""
        return super().wants_step(list(in_flight)[self._stages - 1 :])

    def gathering_seconds(self, first: StepPlan) -> float:
        return 0.0

    def choose(self, plan: StepPlan, decoding: list[Request], has_prompts: bool) -> list[Request]:
        """The rows whose turn it is. Over any round, the shares add up to all of them."""
        draws, share = self._draws, max(1, (len(decoding) + plan.id % self._stages) // self._stages)
        turn = sorted(decoding, key=lambda request: draws.get(request, (0, 0)))[:share]
        through = max(self._recorded, plan.id - self._stages)
        if (due := [request for request in turn if draws.get(request, (0, 0))[0] <= through]) or has_prompts:
            return due
        # The first stage will wait for these, but not for the coordinator as well.
        return [request for request in turn if draws[request][1] <= self._recorded]

    def prompt_tokens(self, plan: StepPlan, backlog: int) -> int:
        """How many of the `backlog` of prompt tokens go into a plan that has its decodes.

        n chunks take as long as n + stages - 1 would on one stage, so smaller ones pay until their fixed cost tells.
        """
        fixed = self._cost.seconds(StepWork(0, 0, 0))
        a_token = self._cost.seconds(StepWork(1, 0, 0)) - fixed
        if plan.entries:  # The decodes pay for some of it.
            fixed = max(0.0, fixed - self.decode_pass_seconds)
        cheapest = math.sqrt(backlog * fixed / a_token / (self._stages - 1)) if a_token > 0 else backlog / self._stages
        self._chunk_tokens = max(self._chunk_tokens, cheapest, backlog / (_PROMPT_ROUNDS * self._stages), _LEAST_CHUNK)
        return math.ceil(self._chunk_tokens)

    def note_plan(self, plan: StepPlan) -> int:
        """Returns its `awaited_step_id`."""
        self._chunk_tokens *= 1 - 1 / (_PROMPT_ROUNDS * self._stages)
        self._awaited = max(self._awaited, self._recorded)
        for request in plan.entries:
            last = self._draws.get(request, (0, 0))[0]
            self._awaited = max(self._awaited, last)
            if request.computed >= len(request.tokens):
                self._draws[request] = plan.id, last
        return self._awaited

    def forget(self, request: Request, replays: bool) -> None:
        """`replays`: whether applying its draws may yet write a recurrent state, into blocks that it now gives up."""
        last = self._draws.pop(request, (0, 0))[0]
        if replays:
            self._awaited = max(self._awaited, last)
