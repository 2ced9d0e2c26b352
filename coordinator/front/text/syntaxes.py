"""How models write reasoning and tool calls. The parser and the grammars both read these descriptions.

Each string is what the model was trained to write. Grammars hold it to that; the parser takes any whitespace, or
none, where a string has some.
"""
# ruff: noqa: RUF001 (DeepSeek's markers hold a full-width bar.)

from dataclasses import dataclass, replace

from shardline.coordinator.front.parsing.scanner import words

THINK, END_THINK = "<think>", "</think>"
MAX_GAP = 2  # So many newlines beside a marker belong to it, and not to the text.


@dataclass(frozen=True, slots=True)
class ReasoningSyntax:
    ended_by_call: bool = False
    always: bool = False  # The model has no mode without reasoning.


REASONING_SYNTAXES = {
    "qwen3": ReasoningSyntax(ended_by_call=True),
    "glm45": ReasoningSyntax(ended_by_call=True),
    "deepseek_r1": ReasoningSyntax(always=True),
    "deepseek_v3": ReasoningSyntax(),
}


@dataclass(frozen=True, slots=True)
class Pairs:
    """Arguments as keys and values, with strings unquoted and unescaped."""

    before_key: str
    after_key: str
    after_value: str
    # Markers of a later argument or call. A value that holds one has lost its end, and has run on into that.
    not_in_values: tuple[str, ...]
    padding: str = ""  # On both sides of a value.
    kinds: tuple[str, str] = ("", "")  # What follows `after_key` for a string and for JSON, if the syntax tells.
    python_literals: bool = False  # True, False and None.


@dataclass(frozen=True, slots=True)
class ToolSyntax:
    """A call is `before_name NAME after_name ARGUMENTS end`, or one JSON object if there is an `envelope`."""

    opening: str = ""
    closing: str = ""
    wraps_all: bool = False  # `opening` and `closing` stand around all of a turn's calls, not around each.
    between: str = ""
    before_name: str = ""
    after_name: str = ""
    end: str = ""
    pairs: Pairs | None = None  # Otherwise the arguments are JSON.
    envelope: str = ""  # The key that holds the arguments, beside "name".
    bare: bool = False  # A reply may be one call with no `opening`.

    @property
    def triggers(self) -> tuple[str, ...]:
        """What starts a call in the middle of text. Models sometimes leave `opening` out."""
        return tuple(words(text)[0] for text in (self.opening, self.before_name) if text)

    @property
    def argument_markers(self) -> tuple[str, ...]:
        """What shows that unquoted arguments are being written."""
        return tuple(text for text in self.pairs.not_in_values if text not in self.triggers) if self.pairs else ()

    @property
    def boundaries(self) -> tuple[str, ...]:
        """Markers between calls at which no unquoted value stops. A call that breaks at one has no value open."""
        markers = (*self.triggers, *words(self.closing))
        return tuple(text for text in markers if not self.pairs or text not in self.pairs.not_in_values)

    @property
    def markers(self) -> tuple[str, ...]:
        pairs = (self.pairs.before_key, self.pairs.after_key, self.pairs.after_value) if self.pairs else ()
        return (self.opening, self.closing, self.before_name, self.after_name, self.end, *pairs)


_GLM_TAGS = ("<arg_key>", "</arg_key>", "<arg_value>")
_DEEPSEEK = ToolSyntax(opening="<｜tool▁calls▁begin｜>", closing="<｜tool▁calls▁end｜>", wraps_all=True)

TOOL_SYNTAXES = {
    "hermes": ToolSyntax(opening="<tool_call>\n", closing="\n</tool_call>", between="\n", envelope="arguments"),
    "llama3_json": ToolSyntax(opening="<|python_tag|>", between="; ", envelope="parameters", bare=True),
    "qwen3_coder": ToolSyntax(
        opening="<tool_call>\n",
        closing="\n</tool_call>",
        between="\n",
        before_name="<function=",
        after_name=">\n",
        pairs=Pairs("<parameter=", ">", "</parameter>\n", ("<parameter=", "<function="), "\n", python_literals=True),
        end="</function>",
    ),
    "glm45": ToolSyntax(
        between="\n",
        before_name="<tool_call>",
        after_name="\n",
        pairs=Pairs("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n", _GLM_TAGS),
        end="</tool_call>",
    ),
    "glm47": ToolSyntax(
        before_name="<tool_call>",
        pairs=Pairs("<arg_key>", "</arg_key><arg_value>", "</arg_value>", _GLM_TAGS),
        end="</tool_call>",
    ),
    "deepseek_v3": replace(
        _DEEPSEEK,
        between="\n",
        before_name="<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
        after_name="\n```json\n",
        end="\n```<｜tool▁call▁end｜>",
    ),
    "deepseek_v31": replace(
        _DEEPSEEK, before_name="<｜tool▁call▁begin｜>", after_name="<｜tool▁sep｜>", end="<｜tool▁call▁end｜>"
    ),
    "deepseek_v32": ToolSyntax(
        opening="<｜DSML｜function_calls>\n",
        closing="</｜DSML｜function_calls>",
        wraps_all=True,
        before_name='<｜DSML｜invoke name="',
        after_name='">\n',
        pairs=Pairs(
            '<｜DSML｜parameter name="',
            '" string="',
            "</｜DSML｜parameter>\n",
            ("<｜DSML｜parameter", "<｜DSML｜invoke", '" string="true">', '" string="false">'),
            kinds=('true">', 'false">'),
        ),
        end="</｜DSML｜invoke>\n",
    ),
}

# The first syntax whose signs are all in the template's source is the model's.
_TEMPLATE_SIGNS = {
    "deepseek_v32": ("｜DSML｜",),
    "deepseek_v3": ("<｜tool▁sep｜>", "```json"),
    "deepseek_v31": ("<｜tool▁sep｜>",),
    "glm47": ("</arg_key><arg_value>",),
    "glm45": ("<arg_key>",),
    "qwen3_coder": ("<function=", "<parameter="),
    "hermes": ("<tool_call>",),
    "llama3_json": ("<|start_header_id|>", '"parameters"'),
}


def guess_tool_syntax(template_source: str) -> str | None:
    return next((name for name, signs in _TEMPLATE_SIGNS.items() if all(s in template_source for s in signs)), None)


def guess_reasoning_syntax(template_source: str) -> str | None:
    if THINK not in template_source and END_THINK not in template_source:
        return None
    if "<｜Assistant｜>" in template_source:
        return "deepseek_v3" if "thinking" in template_source else "deepseek_r1"
    return "glm45" if "[gMASK]" in template_source else "qwen3"
