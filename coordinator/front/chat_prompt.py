"""Reading a chat: its messages, its tools, and what it tells the template."""

from dataclasses import dataclass
from typing import Any

from shardline.coordinator.front.fields import Fields, brief, check_text, check_tree, invalid
from shardline.coordinator.front.limits import MAX_ARGUMENT_MARKS, MAX_MESSAGES, MAX_TOOL_CALLS, MAX_TOOLS
from shardline.coordinator.front.text.reply_options import NO_TOOLS, Tool, ToolUse
from shardline.errors import InvalidRequestError

ROLES = ("system", "developer", "user", "assistant", "tool")
TEXT_FIELD_OF_PART = {**dict.fromkeys(("text", "input_text", "output_text"), "text"), "refusal": "refusal"}
REASONING_PARTS = ("thinking", "reasoning", "reasoning_text", "redacted_thinking")
REASONING_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


@dataclass(frozen=True, slots=True)
class ChatPrompt:
    messages: list[dict[str, Any]]
    template_variables: dict[str, Any]
    add_special_tokens: bool
    tool_use: ToolUse
    continue_final_message: bool


def read_chat_prompt(fields: Fields) -> ChatPrompt:
    given = fields.unread.get("messages")
    if not isinstance(given, list) or not given:
        raise invalid("messages", given, "a list of at least one message")
    entries = enumerate(fields.items("messages", MAX_MESSAGES))
    messages = [_read_message(Fields.of(f"messages[{index}]", message)) for index, message in entries]
    _check_arguments(messages)
    return ChatPrompt(
        messages,
        _read_template_variables(fields),
        fields.flag("add_special_tokens", False),
        _read_tool_use(fields),
        fields.flag("continue_final_message", False),
    )


def _check_arguments(messages: list[dict[str, Any]]) -> None:
    """Arguments are JSON within a string, so the limit on a body's values has not seen theirs."""
    texts = (call["function"]["arguments"] for message in messages for call in message.get("tool_calls", ()))
    if sum(text.count(mark) for text in texts if isinstance(text, str) for mark in ",[{") > MAX_ARGUMENT_MARKS:
        message = (
            f"The calls in 'messages' have over {MAX_ARGUMENT_MARKS} commas and opening brackets in their arguments."
        )
        raise InvalidRequestError(f"{message} Leave out the oldest.", "messages")


def _read_template_variables(fields: Fields) -> dict[str, Any]:
    given = Fields(fields.tree("chat_template_kwargs") or {}).unread
    for name in ("messages", "tools", "chat_template", "continue_final_message"):
        if given.get(name):
            raise InvalidRequestError(f"'chat_template_kwargs' may not set '{name}'.", "chat_template_kwargs")
    variables: dict[str, Any] = {"add_generation_prompt": fields.flag("add_generation_prompt", True)}
    if "reasoning_effort" in fields.unread:
        effort = fields.one_of("reasoning_effort", REASONING_EFFORTS)
        # Qwen's and GLM's templates know the second name, and DeepSeek's the third.
        variables |= {"reasoning_effort": effort, "enable_thinking": effort != "none", "thinking": effort != "none"}
    return variables | given


def _read_message(fields: Fields) -> dict[str, Any]:
    role = fields.one_of("role", ROLES)
    fields.refuse({"function_call": (), "audio": ()})
    where, content = f"{fields.prefix}content", fields.raw("content")
    thoughts: list[str] = []
    if isinstance(content, list):
        texts: list[str] = []
        for index, part in enumerate(content):
            if isinstance(part, dict) and part.get("type") in REASONING_PARTS:
                # Templates print only an assistant's reasoning.
                (thoughts if role == "assistant" else texts).extend(_read_reasoning(f"{where}[{index}]", part))
            else:
                texts.append(_read_part(f"{where}[{index}]", part))
        content = "\n".join(texts)
    elif content is None and role in ("assistant", "tool"):
        content = fields.typed("refusal", str) or ""
    elif not isinstance(content, str):
        raise invalid(where, content, "a string or a list of text parts")
    reasoning, entries = fields.typed("reasoning", str), enumerate(fields.items("tool_calls", MAX_TOOL_CALLS))
    calls = [Fields.of(f"{fields.prefix}tool_calls[{index}]", call) for index, call in entries]
    extras = {
        "name": fields.typed("name", str),
        "tool_call_id": fields.typed("tool_call_id", str),
        "reasoning_content": fields.typed("reasoning_content", str) or reasoning or "\n".join(thoughts),
        # A streamed message may come back with a call that was withdrawn, whose text is in its content.
        "tool_calls": [_read_call(call) for call in calls if not call.flag("withdrawn", False)],
    }
    return {"role": role, "content": check_text(where, content), **{k: value for k, value in extras.items() if value}}


def _read_part(where: str, part: object) -> str:
    if isinstance(part, str):
        return part
    fields = Fields.of(where, part)
    kind = fields.raw("type")
    if not isinstance(kind, str) or kind not in TEXT_FIELD_OF_PART:
        raise invalid(f"{fields.prefix}type", kind, "'text': images, audio and files are not supported")
    return fields.text(TEXT_FIELD_OF_PART[kind])


def _read_reasoning(where: str, part: dict[str, Any]) -> list[str]:
    """Clients differ on the field, and on whether it holds text or parts. Encrypted reasoning has no text."""
    name = next((name for name in ("thinking", "reasoning", "text", "content", "summary") if part.get(name)), None)
    if name is None:
        return []
    if not isinstance(part[name], list):
        return [Fields.of(where, part).text(name)]
    return [Fields.of(f"{where}.{name}[{index}]", inner).text("text") for index, inner in enumerate(part[name])]


def _read_call(fields: Fields) -> dict[str, Any]:
    function = _function_of(fields)
    name, where, arguments = function.text("name"), f"{function.prefix}arguments", function.raw("arguments")
    if not isinstance(arguments, str | dict | None):
        raise invalid(where, arguments, "a JSON object, or its text")
    check_tree(where, arguments)
    call_id = fields.typed("id", str) or ""
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments or "{}"}}


def _function_of(fields: Fields) -> Fields:
    fields.one_of("type", ("function",), "function")
    return Fields.of(f"{fields.prefix}function", fields.raw("function"))


def _read_tool_use(fields: Fields) -> ToolUse:
    tools: dict[str, Tool] = {}
    for index, definition in enumerate(fields.items("tools", MAX_TOOLS)):
        where = f"tools[{index}]"
        function = _function_of(Fields.of(where, definition))
        name = function.text("name")
        if name in tools:
            raise invalid(f"{where}.function.name", name, "unlike the other tools' names")
        function.typed("description", str)
        tools[name] = Tool(name, function.typed("parameters", dict), function.flag("strict", False), definition)
        check_tree(where, definition)
    choice, parallel = fields.raw("tool_choice"), fields.flag("parallel_tool_calls", True)
    if isinstance(choice, dict) and choice.get("type") != "allowed_tools":
        named = _find_tool(Fields.of("tool_choice", choice), tools).name
        return ToolUse(tuple(tools.values()), "required", named, parallel)
    if isinstance(choice, dict):
        allowed = Fields.of("tool_choice", choice).inner("allowed_tools")
        choice, entries = allowed.one_of("mode", ("auto", "required")), enumerate(allowed.items("tools", MAX_TOOLS))
        found = [_find_tool(Fields.of(f"{allowed.prefix}tools[{index}]", entry), tools) for index, entry in entries]
        tools = {tool.name: tool for tool in found}
    if choice not in (None, "none", "auto", "required"):
        raise invalid("tool_choice", choice, "'none', 'auto', 'required' or an object that names a tool")
    if choice == "required" and not tools:
        raise InvalidRequestError("'tool_choice' requires a call, so 'tools' needs at least one tool.", "tool_choice")
    return ToolUse(tuple(tools.values()), choice or "auto", None, parallel) if tools else NO_TOOLS


def _find_tool(fields: Fields, tools: dict[str, Tool]) -> Tool:
    function = _function_of(fields)
    if (name := function.text("name")) not in tools:
        raise invalid(f"{function.prefix}name", name, f"the name of one of 'tools': {brief(list(tools))}")
    return tools[name]
