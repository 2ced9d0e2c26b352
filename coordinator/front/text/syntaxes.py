"""How models write reasoning and tool calls. The parser and the grammars both read these descriptions.

Each string is what the model was trained to write. Grammars hold it to that; the parser takes any whitespace, or
none, where a string has some.
"""
# ruff: noqa: RUF001 (DeepSeek's markers hold a full-width bar.)

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from shardline.config.syntax_names import HARMONY
from shardline.coordinator.front.parsing.scanner import words

MAX_GAP = 2  # So many newlines beside a marker belong to it, and not to the text.
# Where a template writes one of these, it ends the model's turn. config.json often omits it.
STOP_TOKENS = ("<|im_end|>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>", "[e~[")


@dataclass(frozen=True, slots=True)
class ReasoningSyntax:
    start: str = "<think>"
    end: str = "</think>"
    ended_by_call: bool = False  # The model may leave `end` out before a call.
    always: bool = False  # The model has no mode without reasoning.


THINK_TAGS = ReasoningSyntax()
REASONING_SYNTAXES = {
    "qwen3": ReasoningSyntax(ended_by_call=True),
    "glm45": ReasoningSyntax(ended_by_call=True),
    "deepseek_r1": ReasoningSyntax(always=True),
    "deepseek_v3": THINK_TAGS,
    "gemma4": ReasoningSyntax("<|channel>thought", "<channel|>", ended_by_call=True),
    "kimi_k2": ReasoningSyntax(ended_by_call=True),
    "minimax_m2": ReasoningSyntax(ended_by_call=True, always=True),
    "mistral": ReasoningSyntax("[THINK]", "[/THINK]", ended_by_call=True),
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
    pairs: Pairs | None = None  # With neither this nor `quote`, the arguments are JSON.
    quote: str = ""  # The arguments nest as in JSON, but keys are bare, and strings stand unescaped between these.
    envelope: str = ""  # The key that holds the arguments, beside "name".
    bare: bool = False  # A reply may be one call with no `opening`.
    call_id: str = ""  # The format of an id in a prompt, from the call's `name` and its `number` in the chat.
    namespace: str = ""  # With this, the model writes an id in place of NAME: `namespace NAME:NUMBER`.
    before_id: str = ""  # This and an id may follow NAME.
    older_form_of: str = ""  # That syntax's parser name covers this one too.

    @property
    def name_pattern(self) -> re.Pattern[str]:
        """What a tool's name may hold."""
        return re.compile(f'[^\n<>"{re.escape("{" if self.quote else self.after_name[:1])}]*')

    @property
    def escapes_strings(self) -> bool:
        return not self.pairs and not self.quote

    @property
    def triggers(self) -> tuple[str, ...]:
        """What starts a call in the middle of text. Models sometimes leave `opening` out."""
        return tuple(words(text)[0] for text in (self.opening, self.before_name) if text)

    @property
    def argument_markers(self) -> tuple[str, ...]:
        """What shows that unquoted arguments are being written."""
        markers = self.pairs.not_in_values if self.pairs else words(self.quote)
        return tuple(text for text in markers if not text.startswith(self.triggers))

    @property
    def boundaries(self) -> tuple[str, ...]:
        """Markers between calls at which no unquoted value stops. A call that breaks at one has no value open."""
        stops = self.pairs.not_in_values if self.pairs else ()
        markers = (*self.triggers, *words(self.closing))
        return tuple(text for text in markers if not any(stop.startswith(text) for stop in stops))

    @property
    def markers(self) -> tuple[str, ...]:
        pairs = (self.pairs.before_key, self.pairs.after_key, self.pairs.after_value) if self.pairs else ()
        around_name = (self.before_name, self.before_id, self.after_name)
        return (self.opening, self.closing, *around_name, self.end, self.quote, *pairs)


_GLM_TAGS = ("<arg_key>", "</arg_key>", "<arg_value>")
_DEEPSEEK = ToolSyntax(opening="<｜tool▁calls▁begin｜>", closing="<｜tool▁calls▁end｜>", wraps_all=True)
_NINE_CHARACTERS = "{number:09d}"  # Mistral's templates refuse an id of another length.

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
    "gemma4": ToolSyntax(before_name="<|tool_call>call:", quote='<|"|>', end="<tool_call|>"),
    "kimi_k2": ToolSyntax(
        opening="<|tool_calls_section_begin|>",
        closing="<|tool_calls_section_end|>",
        wraps_all=True,
        before_name="<|tool_call_begin|>",
        namespace="functions.",
        after_name="<|tool_call_argument_begin|>",
        end="<|tool_call_end|>",
        call_id="functions.{name}:{number}",
    ),
    "minimax_m2": ToolSyntax(
        opening="<minimax:tool_call>\n",
        closing="</minimax:tool_call>",
        wraps_all=True,
        before_name='<invoke name="',
        after_name='">\n',
        pairs=Pairs('<parameter name="', '">', "</parameter>\n", ("<parameter name=", "<invoke name=")),
        end="</invoke>\n",
    ),
    "mistral": ToolSyntax(
        before_name="[TOOL_CALLS]", before_id="[CALL_ID]", after_name="[ARGS]", call_id=_NINE_CHARACTERS
    ),
    "mistral_json": ToolSyntax(
        opening="[TOOL_CALLS][",
        closing="]",
        wraps_all=True,
        between=", ",
        envelope="arguments",
        call_id=_NINE_CHARACTERS,
        older_form_of="mistral",
    ),
}

# The first syntax whose signs are all in the template's source is the model's.
_HARMONY_SIGNS = (HARMONY, "<|channel|>", "<|message|>")
_TOOL_SIGNS = [
    _HARMONY_SIGNS,
    ("gemma4", "<|tool_call>"),
    ("kimi_k2", "<|tool_call_argument_begin|>"),
    ("minimax_m2", "<minimax:tool_call>"),
    ("mistral", "[TOOL_CALLS]", "[ARGS]"),
    ("mistral_json", "[TOOL_CALLS]"),
    ("deepseek_v32", "｜DSML｜"),
    ("deepseek_v3", "<｜tool▁sep｜>", "```json"),
    ("deepseek_v31", "<｜tool▁sep｜>"),
    ("glm47", "</arg_key><arg_value>"),
    ("glm45", "<arg_key>"),
    ("qwen3_coder", "<function=", "<parameter="),
    ("hermes", "<tool_call>"),
    ("llama3_json", "<|start_header_id|>", '"parameters"'),
]
_REASONING_SIGNS = [
    _HARMONY_SIGNS,
    ("gemma4", "<channel|>"),
    ("mistral", "[THINK]"),
    ("kimi_k2", "think>", "<|im_middle|>"),
    ("minimax_m2", "think>", "]~b]"),
    ("deepseek_v3", "think>", "<｜Assistant｜>", "thinking"),
    ("deepseek_r1", "think>", "<｜Assistant｜>"),
    ("glm45", "think>", "[gMASK]"),
    ("qwen3", "<think>"),
    ("qwen3", "</think>"),
]


def guess_tool_syntax(template_source: str) -> str | None:
    return _guess(_TOOL_SIGNS, template_source)


def guess_reasoning_syntax(template_source: str) -> str | None:
    return _guess(_REASONING_SIGNS, template_source)


def _guess(table: Sequence[tuple[str, ...]], source: str) -> str | None:
    return next((name for name, *signs in table if all(sign in source for sign in signs)), None)
