"""Chat templates, in a sandbox that offers them what transformers does."""

import json
import os
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node, Scope
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from shardline.coordinator.text.tokenizer import read_tokenizer_config
from shardline.errors import ConfigError, InvalidRequestError
from shardline.files import read_text


class ChatTemplate:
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
        self._knows_developer = "'developer'" in source or '"developer"' in source

    def render(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        if not self._knows_developer:  # OpenAI's newer name for the system role; templates may drop it.
            messages = [{**m, "role": "system"} if m["role"] == "developer" else m for m in messages]
        try:
            return self._template.render({**self._defaults, **variables, "messages": messages})
        except Exception as error:  # A template is a program: odd input can make it raise anything.
            raise InvalidRequestError(
                f"The chat template refused these messages: {str(error)[:300]!r}", "messages"
            ) from error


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
    if isinstance(source, list) and all(isinstance(entry, dict) for entry in source):
        source = next((entry.get("template") for entry in source if entry.get("name") == "default"), None)
    if not source:
        return None
    if not isinstance(source, str):
        raise ConfigError(f"'chat_template' in {origin} must be a string, or a list of named templates.")
    return ChatTemplate(source, origin, named_tokens)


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
