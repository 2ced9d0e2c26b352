"""What a job reads of a reply, in each API's shape."""

from array import array
from base64 import b64decode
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
    return (
        any(map(body.get, ("choices", "data", "results")))
        or body.get("type") == "message"
        or body.get("object") == "response"
    )


def token_counts(body: dict[str, Any]) -> dict[str, int]:
    """Under a chat's names. Empty if the reply has none."""
    if not (usage := body.get("usage")):
        return {}
    if "prompt_tokens" in usage:
        return {name: usage.get(name) or 0 for name in ("prompt_tokens", "completion_tokens")}
    inputs = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
    return {"prompt_tokens": sum(usage.get(name) or 0 for name in inputs), "completion_tokens": usage["output_tokens"]}


def pooled_columns(body: dict[str, Any]) -> dict[str, Any]:
    """Scores are in the documents' order, and None for those outside `top_n`. Empty if the reply is a text."""
    if "results" in body:
        scores = {each["index"]: each["relevance_score"] for each in body["results"]}
        return {"scores": [scores.get(index) for index in range(max(scores) + 1)]}
    if not (data := body.get("data")):
        return {}
    if "score" in data[0]:
        return {"scores": [each["score"] for each in data]}
    vector = data[0]["embedding"]
    return {"embedding": array("f", b64decode(vector)).tolist() if isinstance(vector, str) else vector}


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
