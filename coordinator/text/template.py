"""Chat templates, in a sandbox that offers them what transformers does."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node, Scope
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from shardline.coordinator.text.schemas import load_json
from shardline.coordinator.text.tokenizer import read_tokenizer_config
from shardline.errors import ConfigError, InvalidRequestError
from shardline.files import read_text

Message = Mapping[str, Any]

_PROBE = "shardline_probe_7f3a"  # Put into a template's input to see where it comes out.
_QUESTION = {"role": "user", "content": "Hello"}


class ChatTemplate:
    for_tools: "ChatTemplate | None" = None  # Some checkpoints have a second template for requests with tools.

    def __init__(self, source: str, origin: str, named_tokens: Mapping[str, str]) -> None:
        """`origin` says in errors where the source came from."""
        fix = "Correct it, or give another with --chat-template."
        if not _has_tags(source):
            raise ConfigError(f"The chat template in {origin} has no Jinja tags. {fix}")
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        sandbox.filters["tojson"] = _to_json
        sandbox.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)
        try:
            self._template = sandbox.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise ConfigError(
                f"The chat template in {origin} is invalid at line {error.lineno}: {error.message} {fix}"
            ) from error
        self._defaults = {**named_tokens, "tools": None, "documents": None, "add_generation_prompt": True}
        self.source = source

    def render(
        self,
        messages: Sequence[Message],
        variables: Mapping[str, Any],
        tools: Sequence[Mapping[str, Any]] = (),
        continue_final_message: bool = False,
    ) -> str:
        """`messages` and `tools` are in OpenAI's shape, with each content a string."""
        messages = [self._adapted(message, index) for index, message in enumerate(messages)]
        variables = {**variables, "tools": list(tools)} if tools else variables
        if not continue_final_message:
            return self._render(messages, variables)
        messages[-1] = {**messages[-1], "content": f"{messages[-1]['content']}{_PROBE} "}
        text, found, rest = self._render(messages, {**variables, "add_generation_prompt": False}).rpartition(_PROBE)
        if not found:
            raise InvalidRequestError(
                "The chat template does not print the final message, so it cannot be continued.",
                "continue_final_message",
            )
        return text if rest.startswith(" ") else text.rstrip()  # The template would have trimmed the message.

    @cached_property
    def prints_tools(self) -> bool:
        function = {"name": _PROBE, "description": "", "parameters": {"type": "object", "properties": {}}}
        text = self._try([_QUESTION], tools=[{"type": "function", "function": function}])
        return "tools" in self.source if text is None else _PROBE in text

    @cached_property
    def _knows_developer(self) -> bool:
        """OpenAI's newer name for the system role. Some templates name it and still drop its messages."""
        named = "'developer'" in self.source or '"developer"' in self.source
        return named and _PROBE in (self._try([{"role": "developer", "content": _PROBE}, _QUESTION]) or "")

    @cached_property
    def _takes_argument_objects(self) -> bool:
        """A template that wants a call's arguments as a string fails on an object, or prints Python's form of it."""
        call = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": {_PROBE: 1}}}
        text = self._try([_QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}])
        return text is not None and repr(_PROBE) not in text

    def _adapted(self, message: Message, index: int) -> Message:
        if message["role"] == "developer" and not self._knows_developer:
            return {**message, "role": "system"}
        if not message.get("tool_calls"):
            return message
        calls = []
        for number, call in enumerate(message["tool_calls"]):
            arguments = call["function"].get("arguments") or {}
            if self._takes_argument_objects:
                arguments = _as_object(arguments, f"messages[{index}].tool_calls[{number}].function.arguments")
            elif not isinstance(arguments, str):
                arguments = _to_json(arguments)
            calls.append({**call, "function": {**call["function"], "arguments": arguments}})
        return {**message, "tool_calls": calls}

    def _try(self, messages: Sequence[Message], **variables: Any) -> str | None:
        try:
            return self._render(messages, variables)
        except InvalidRequestError:
            return None

    def _render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        try:
            return self._template.render({**self._defaults, **variables, "messages": messages})
        except Exception as error:  # A template is a program: odd input can make it raise anything.
            raise InvalidRequestError(
                f"The chat template refused these messages: {str(error)[:300]!r}", "messages"
            ) from error


def _as_object(arguments: Any, field: str) -> Any:
    with suppress(ValueError):
        value = load_json(arguments) if isinstance(arguments, str) else arguments
        if value is None or isinstance(value, Mapping):
            return value or {}
    raise InvalidRequestError(f"'{field}' must hold a JSON object, which this model's chat template reads.", field)


def load_chat_template(folder: Path, flag: str | None, named_tokens: Mapping[str, str]) -> ChatTemplate | None:
    """Take --chat-template, else chat_template.jinja, else the one in tokenizer_config.json."""
    if flag is not None:
        if _has_tags(flag) and not os.path.exists(flag):
            return ChatTemplate(flag, "--chat-template", named_tokens)
        return ChatTemplate(read_text(Path(flag).expanduser()), flag, named_tokens)
    path = folder / "chat_template.jinja"
    if path.exists():
        return ChatTemplate(read_text(path), str(path), named_tokens)
    origin = str(folder / "tokenizer_config.json")
    source = read_tokenizer_config(folder).get("chat_template")
    for_tools = None
    if isinstance(source, list) and all(isinstance(entry, dict) for entry in source):
        named = {str(entry.get("name")): entry.get("template") for entry in source}
        source, for_tools = named.get("default"), named.get("tool_use")
    if not source:
        return None
    if not isinstance(source, str) or not isinstance(for_tools, str | None):
        raise ConfigError(f"'chat_template' in {origin} must be a string, or a list of named templates.")
    template = ChatTemplate(source, origin, named_tokens)
    if for_tools:
        template.for_tools = ChatTemplate(for_tools, origin, named_tokens)
    return template


def _has_tags(text: str) -> bool:
    return "{{" in text or "{%" in text


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's text for training; here it just renders its body."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it as an instance attribute.)

    def parse(self, parser: Parser) -> Node:
        next(parser.stream)
        return Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **layout: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which is not what models were trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **layout)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(format: str) -> str:
    return datetime.now().strftime(format)
