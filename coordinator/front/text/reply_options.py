"""What a request may ask of its reply's form: calls of tools, a format, or a reasoning effort."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]  # From least to most.


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    parameters: Mapping[str, Any] | None  # A JSON schema.
    strict: bool
    definition: Mapping[str, Any]  # The whole entry of `tools`, which the template prints.


@dataclass(frozen=True, slots=True)
class ToolUse:
    tools: tuple[Tool, ...] = ()
    choice: Literal["none", "auto", "required"] = "auto"
    named: str | None = None  # With "required": exactly one call, of this tool.
    parallel: bool = True

    @property
    def allowed(self) -> bool:
        return bool(self.tools) and self.choice != "none"


NO_TOOLS = ToolUse()


@dataclass(frozen=True, slots=True)
class JsonFormat:
    schema: Mapping[str, Any]
    field: str  # Where in the request it was, for errors.


@dataclass(frozen=True, slots=True)
class RegexFormat:
    pattern: str
    field: str


@dataclass(frozen=True, slots=True)
class ChoiceFormat:
    choices: tuple[str, ...]
    field: str


@dataclass(frozen=True, slots=True)
class GrammarFormat:
    grammar: str  # Lark or EBNF.
    field: str


OutputFormat = JsonFormat | RegexFormat | ChoiceFormat | GrammarFormat
