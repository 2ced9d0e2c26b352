"""What a job reads of a reply, in each API's shape."""

from typing import Any

# No text can match these, since quotation marks in strings are escaped.
CUT_SHORT = (
    b'"finish_reason":"length"',
    b'"reason":"max_output_tokens"',
    b'"stop_reason":"max_tokens"',
    b'"stop_reason":"model_context_window_exceeded"',
)
_FINISH_REASONS = {"tool_use": "tool_calls", "max_tokens": "length", "model_context_window_exceeded": "length"}


def is_answer(body: dict[str, Any]) -> bool:
    return bool(body.get("choices")) or body.get("type") == "message" or body.get("object") == "response"


def token_counts(body: dict[str, Any]) -> dict[str, int]:
    """Under a chat's names. Empty if the reply has none."""
    if not (usage := body.get("usage")):
        return {}
    if "prompt_tokens" in usage:
        return {name: usage[name] for name in ("prompt_tokens", "completion_tokens")}
    inputs = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
    return {"prompt_tokens": sum(usage.get(name) or 0 for name in inputs), "completion_tokens": usage["output_tokens"]}


def text_and_finish_reason(body: dict[str, Any]) -> tuple[str | None, str]:
    """As a chat would give them."""
    if "choices" in body:
        choice = body["choices"][0]
        return choice["message"]["content"] if "message" in choice else choice["text"], choice["finish_reason"]
    if "output" in body:
        parts = [part for item in body["output"] if item["type"] == "message" for part in item["content"]]
        called = any(item["type"].endswith("_call") for item in body["output"])
        reason = "length" if body["status"] == "incomplete" else "tool_calls" if called else "stop"
    else:
        parts, reason = body["content"], _FINISH_REASONS.get(body["stop_reason"], "stop")
    return "".join(part.get("text", "") for part in parts), reason
