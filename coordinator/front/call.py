"""One HTTP request or gRPC call, and all that the log says of it."""

import json
import logging
import re
import time
import traceback
import uuid
from contextvars import ContextVar
from typing import Any

from shardline.config.settings import Settings
from shardline.config.tenants import Tenant
from shardline.contracts.rpc import REQUEST_ID
from shardline.coordinator.front.chat_prompt import ChatPrompt
from shardline.coordinator.front.reply import Reply
from shardline.coordinator.front.request import Prompt, TextPrompt
from shardline.coordinator.front.text.image_marks import with_images_as_text
from shardline.errors import InvalidRequestError, ShardlineError

log = logging.getLogger(__name__)


class Call:
    """Only --enable-log-requests lets a client's text into the log. Errors' messages may quote it, so they stay out."""

    def __init__(self, route: str, given_id: str, settings: Settings) -> None:
        self.request_id = given_id if re.fullmatch(REQUEST_ID, given_id) else uuid.uuid4().hex
        self.client = 0  # Its tenant's number. Clients share the server fairly.
        self.tenant: Tenant | None = None
        self.trace_id: str | None = None
        self.reply: Reply | None = None
        self.status: int | str = "cancelled"  # HTTP's or gRPC's, once there is one.
        self.is_routine = False  # Probes and scrapes would drown the log.
        self.route = route
        self._settings = settings
        self.failure: dict[str, str] = {}  # Not the error itself, whose traceback holds the request's body.
        self.arrived_at = time.monotonic()

    def explain(self, error: Exception) -> str:
        """What to tell the client of an error. A fault of ours goes to the log instead."""
        self.failure = {"error": type(error).__name__}
        if isinstance(error, InvalidRequestError) and error.field:
            self.failure["field"] = error.field
        if isinstance(error, ShardlineError):
            return str(error)
        if self._settings.enable_log_requests:
            trace = "".join(traceback.format_exception(error)).rstrip()
        else:
            frames = "".join(traceback.format_tb(error.__traceback__))
            trace = f"{frames}{type(error).__name__} (--enable-log-requests shows its message)"
        log.error("Request %s failed:\n%s", self.request_id, trace, extra={"request_id": self.request_id})
        return "The server failed on this request. Its log has the details."

    def log_prompts(self, prompts: list[Prompt]) -> None:
        """Empties the list, since prompts may be large and the reply long."""
        while prompts and self._settings.enable_log_requests:
            self._log("arrived", {"prompt": _as_sent(prompts.pop(0))})

    def log_end(self) -> None:
        if self.is_routine or not (self._settings.log_format == "json" or self._settings.enable_log_requests):
            return
        fields: dict[str, Any] = {"route": self.route, "status": self.status}
        fields["seconds"] = round(time.monotonic() - self.arrived_at, 4)
        if self.tenant:
            fields["tenant"] = self.tenant.name
        if self.trace_id:
            fields["trace_id"] = self.trace_id
        if (reply := self.reply) is not None:
            fields |= {
                "outcome": reply.outcome,
                "prompt_tokens": reply.prompt_tokens,
                "cached_tokens": reply.cached_tokens,
                "completion_tokens": reply.completion_tokens,
            }
            if reply.completion_tokens:
                fields["first_token_seconds"] = round(reply.first_token_at - self.arrived_at, 4)
        self._log("ended", fields | self.failure)

    def _log(self, event: str, fields: dict[str, Any]) -> None:
        details = "." if self._settings.log_format == "json" else f": {json.dumps(fields, ensure_ascii=False)}"
        log.info("Request %s %s%s", self.request_id, event, details, extra={"request_id": self.request_id, **fields})


CURRENT_CALL: ContextVar[Call] = ContextVar("call")  # Of an HTTP route.


def _as_sent(prompt: Prompt) -> object:
    if isinstance(prompt, ChatPrompt):
        return with_images_as_text(prompt.messages, lambda _: "[image]")
    return prompt.text if isinstance(prompt, TextPrompt) else list(prompt)
