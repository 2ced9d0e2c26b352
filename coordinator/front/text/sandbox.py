"""Jinja's sandbox, with what transformers offers a chat template, and limits on one rendering's time and output."""

import json
import time
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from shardline.errors import InvalidRequestError

# Some templates scan all messages for each message, or print a call's name again for each of its results.
MAX_RENDER_SECONDS = 3.0  # Of CPU time.
MAX_RENDER_CHARACTERS = 2**25  # A macro's output counts again where it is printed.

_BUDGET = "shardline budget"  # Not a name that a template can spell.


class TemplateRefusal(InvalidRequestError):
    """The template raised an error, and not one of the limits."""


class SandboxedTemplate:
    def __init__(self, source: str, rewrite: Callable[[str], str]) -> None:
        """`rewrite` is applied to each of the template's own strings. Raises jinja2.TemplateSyntaxError."""
        self._arguments = source, rewrite
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag], finalize=_count_output
        )
        sandbox.filters.update(tojson=to_json, check_time=_check_time)
        sandbox.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)
        tree = sandbox.parse(source)
        for constant in tree.find_all(nodes.Const):
            if isinstance(constant.value, str):
                constant.value = rewrite(constant.value)
        for text in tree.find_all(nodes.TemplateData):
            text.data = rewrite(text.data)
        repeated: list[nodes.For | nodes.Macro] = [*tree.find_all(nodes.For), *tree.find_all(nodes.Macro)]
        for block in repeated:
            check = nodes.Filter(nodes.Const(None), "check_time", [], [], None, None)
            block.body.insert(0, nodes.ExprStmt(check).set_lineno(block.lineno))
        self._template = sandbox.from_string(tree.set_environment(sandbox))  # type: ignore[arg-type]

    def __reduce__(self) -> tuple[Any, ...]:
        return SandboxedTemplate, self._arguments  # Jinja's compiled code does not pickle.

    def render(self, variables: Mapping[str, Any]) -> str:
        try:
            return self._template.render({**variables, _BUDGET: _Budget()})
        except InvalidRequestError:
            raise
        except Exception as error:  # A template is a program: odd input can make it raise anything.
            reason = str(error)[:300].encode(errors="ignore").decode()
            raise TemplateRefusal(f"The chat template refused these messages: {reason!r}", "messages") from error


def to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **layout: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which is not what models were trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **layout)


class _Budget:
    def __init__(self) -> None:
        self.characters = MAX_RENDER_CHARACTERS
        self.cpu_deadline = time.thread_time() + MAX_RENDER_SECONDS
        self.earliest_deadline = time.monotonic() + MAX_RENDER_SECONDS  # This clock is far cheaper to read.


@jinja2.pass_context
def _check_time(context: Context, _: None) -> None:
    budget = context.parent[_BUDGET]
    if time.monotonic() > budget.earliest_deadline and time.thread_time() > budget.cpu_deadline:
        raise InvalidRequestError(
            f"The chat template takes over {MAX_RENDER_SECONDS:g} s on this request. Send fewer messages or tools.",
            "messages",
        )


@jinja2.pass_context
def _count_output(context: Context, value: object) -> str:
    budget, text = context.parent[_BUDGET], str(value)
    budget.characters -= len(text)
    if budget.characters < 0:
        raise InvalidRequestError(
            f"The chat template makes over {MAX_RENDER_CHARACTERS} characters of this request, which exceeds the "
            "model's maximum context length. Shorten it.",
            "messages",
        )
    return text


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's text for training; here it just renders its body."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it as an instance attribute.)

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(format: str) -> str:
    return datetime.now().strftime(format)
