"""Rewriting a chat that OpenAI's API allows into one that a stricter template prints whole."""

from collections.abc import Mapping, Sequence
from itertools import count, groupby, takewhile
from typing import Any

from shardline.coordinator.front.text.sandbox import to_json

Message = Mapping[str, Any]

INSTRUCTING = ("system", "developer")


def with_call_ids(messages: Sequence[Message], id_format: str) -> list[Message]:
    """A model imitates the ids in its prompt, and a client's may come from another model."""
    numbers, renamed, result = count(), dict[str, list[str]](), list[Message]()
    for message in messages:
        if calls := message.get("tool_calls"):
            renamed = {}
            ids = [id_format.format(name=call["function"]["name"], number=next(numbers)) for call in calls]
            for call, new in zip(calls, ids, strict=True):
                renamed.setdefault(call.get("id") or "", []).append(new)
            message = {**message, "tool_calls": [{**call, "id": new} for call, new in zip(calls, ids, strict=True)]}
        elif message["role"] == "tool" and (waiting := renamed.get(message.get("tool_call_id") or "")):
            message = {**message, "tool_call_id": waiting.pop(0)}
        result.append(message)
    return result


def with_one_system_message(messages: Sequence[Message]) -> list[Message]:
    """Those at the start are joined. A later one keeps its place, and so the prefix cache, as the user's.

    After a tool's result it joins that: at a new user turn, templates drop the reasoning of all earlier turns.
    """
    leading = list(takewhile(lambda message: message["role"] in INSTRUCTING, messages))
    rest: list[Message] = []
    for is_instructing, run in groupby(messages[len(leading) :], lambda message: message["role"] in INSTRUCTING):
        if not is_instructing:
            rest += run
        elif rest[-1]["role"] == "tool":
            rest[-1] = _joined([rest[-1], *run])
        else:
            rest += ({**message, "role": "user"} for message in run)
    return [_joined(leading), *rest] if leading else rest


def with_one_call_a_message(messages: Sequence[Message]) -> list[Message]:
    """Each call is followed by its result, which is found by id, or else by order."""
    result: list[Message] = []
    at = 0
    while at < len(messages):
        message, at = messages[at], at + 1
        if len(calls := message.get("tool_calls") or ()) < 2:
            result.append(message)
            continue
        first = at
        while at < len(messages) and messages[at]["role"] == "tool":
            at += 1
        places = {call.get("id"): index for index, call in enumerate(calls)}
        answers: list[list[Message]] = [[] for _ in calls]
        for index, answer in enumerate(messages[first:at]):
            place = places.get(answer.get("tool_call_id"), index) if len(places) == len(calls) else index
            answers[min(place, len(calls) - 1)].append(answer)
        for call, own in zip(calls, answers, strict=True):
            result += [{**message, "tool_calls": [call]}, *own]
            message = {"role": "assistant", "content": ""}
    return result


def with_content_before_calls(messages: Sequence[Message]) -> list[Message]:
    """The content gets a message of its own, since that is the order in which the model wrote them."""
    result: list[Message] = []
    for message in messages:
        if message.get("tool_calls") and message.get("content"):
            result.append({key: value for key, value in message.items() if key != "tool_calls"})
            message = {"role": "assistant", "content": "", "tool_calls": message["tool_calls"]}
        result.append(message)
    return result


def with_thinking_field(message: Message) -> Message:
    """For gpt-oss's template, which prints a call's content as analysis too, and refuses the two together."""
    if not (reasoning := message.get("reasoning_content")):
        return message
    if message.get("tool_calls") and message.get("content"):
        return {**message, "thinking": f"{reasoning}\n\n{message['content']}", "content": ""}
    return {**message, "thinking": reasoning}


def in_strict_order(messages: Sequence[Message], keeps_last: bool) -> list[Message]:
    """One system message, then the user and the assistant in turn, with results only after calls."""
    turns: list[list[Message]] = []
    messages = with_one_system_message(messages)
    for index, message in enumerate(messages):
        role, last = message["role"], turns[-1][-1] if turns else {"role": "system"}
        if role == "tool" and last["role"] != "tool" and not last.get("tool_calls"):
            role, message = "user", _result_as_text(message)
        is_empty = not message.get("content") and not message.get("tool_calls")
        if role == "assistant" and is_empty and not (keeps_last and index == len(messages) - 1):
            continue
        if role == "assistant" and last["role"] in INSTRUCTING:
            turns.append([{"role": "user", "content": ""}])
        if role == "user" and (last["role"] == "tool" or last.get("tool_calls")):
            turns.append([{"role": "assistant", "content": " "}])  # A call does not count as the assistant's turn.
        if role == last["role"] and role in ("user", "assistant"):
            turns[-1].append(message)
        else:
            turns.append([message])
    if not turns or turns[-1][-1]["role"] in INSTRUCTING:
        turns.append([{"role": "user", "content": ""}])
    return list(map(_joined, turns))


def as_plain_text(messages: Sequence[Message], keeps_last: bool) -> list[Message]:
    """For a template that knows only a user and an assistant. Calls are written as a grammar would force them."""

    def plain(message: Message) -> Message:
        if message["role"] == "tool":
            return _result_as_text(message)
        content = "\n".join(
            filter(None, [message.get("content"), *map(_call_as_text, message.get("tool_calls") or ())])
        )
        return {"role": "assistant" if message["role"] == "assistant" else "user", "content": content}

    return in_strict_order(list(map(plain, messages)), keeps_last)


def completed_tool(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    """With the optional parts that templates take for granted, and as text the defaults that they join to text."""

    def schema(node: Any) -> Any:
        if not isinstance(node, Mapping):
            return node
        if ("enum" in node or "oneOf" in node) and not isinstance(node.get("default", ""), str):
            node = {**node, "default": to_json(node["default"])}
        return {key: schema(value) for key, value in node.items()}

    function = tool["function"]
    parameters = schema(function.get("parameters") or {"type": "object", "properties": {}})
    return {
        **tool,
        "function": {**function, "description": function.get("description") or "", "parameters": parameters},
    }


def _call_as_text(call: Mapping[str, Any]) -> str:
    name, arguments = to_json(call["function"]["name"]), call["function"]["arguments"]
    arguments = arguments if isinstance(arguments, str) else to_json(arguments)
    return f'<tool_call>\n{{"name": {name}, "arguments": {arguments}}}\n</tool_call>'


def _result_as_text(message: Message) -> Message:
    return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}


def _joined(messages: Sequence[Message]) -> Message:
    if len(messages) == 1:
        return messages[0]
    texts = {key: "\n\n".join(m[key] for m in messages if m.get(key)) for key in ("content", "reasoning_content")}
    calls = [call for message in messages for call in message.get("tool_calls") or ()]
    parts = {key: value for key, value in {**texts, "tool_calls": calls}.items() if value}
    return {**messages[0], **parts}
