"""Anthropic's shape of an error."""

import re
from typing import Any

PREFIX = "/v1/messages"

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
# The checks that all APIs share name a field as a chat would.
_RENAMED = (
    (r"\.function\.parameters", ".input_schema"),
    (r"\.function\.", "."),
    (r"^response_format.*", "output_config.format.schema"),
    (r"^stop$", "stop_sequences"),
)


def is_anthropic_route(path: str) -> bool:
    return f"{path}/".startswith(f"{PREFIX}/")


def describe_for_anthropic(status: int, body: dict[str, Any], request_id: str) -> dict[str, Any]:
    """`body` is the error in OpenAI's shape."""
    message, field = body["error"]["message"], body["error"]["param"]
    if renamed := field:
        for pattern, name in _RENAMED:
            renamed = re.sub(pattern, name, renamed)
        message = message.replace(f"'{field}'", f"'{renamed}'", 1)
    error = {"type": _TYPES.get(status, "invalid_request_error"), "message": message}
    return {"type": "error", "error": error, "request_id": request_id}
