"""Handing finished replies to the workers, for suffix lookup."""

import os
from collections.abc import Iterable
from hashlib import blake2b

from shardline.coordinator.scheduling.request import Request
from shardline.v1.worker_pb2 import Reply, Step


class ReplyLog:
    """A reply drafts only for requests that could share its prefix: how fast drafts are accepted would reveal it."""

    def __init__(self) -> None:
        # So that no salt can be chosen for its scope, and none outlives this scheduler in workers that are kept.
        self._secret = os.urandom(16)
        self._unsent: list[Reply] = []

    def add(self, request: Request) -> None:
        """For a running request that ends, however it does: a stop string ends it by an abort."""
        tokens = request.tokens[request.prompt_length :]
        if len(tokens) > 1:
            self._unsent.append(Reply(scope=self._scope(request), tokens=tokens.tobytes()))

    def attach(self, step: Step, running: Iterable[Request]) -> None:
        by_row = {request.row: request for request in running} if step.new_rows else {}
        for new in step.new_rows:
            new.scope = self._scope(by_row[new.row])
        step.replies.extend(self._unsent)
        self._unsent.clear()

    def _scope(self, request: Request) -> int:
        return int.from_bytes(blake2b(request.root_key, key=self._secret, digest_size=8).digest(), signed=True)
