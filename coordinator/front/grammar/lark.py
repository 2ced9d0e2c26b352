"""Writing a grammar in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Callable, Iterable, Mapping

from shardline.coordinator.front.text.schemas import Schema

ANY_TEXT = "/(?s:.*)/"

# JSON is one line with at most one space at a time: a model that may pad without limit sometimes never stops.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# Otherwise llguidance writes out all text that a grammar leaves no choice in, and /(a{9999}){9999}/ stalls a worker.
_OPTIONS = '%llguidance {"no_forcing": true}'


class Lark:
    """Methods return expressions. A lexeme is a run of text, and can hold no special token and no JSON schema."""

    def __init__(self, special_tokens: Mapping[str, int]) -> None:
        self._special_tokens = special_tokens
        self._splitter = re.compile(f"({'|'.join(map(re.escape, special_tokens)) or '(?!)'})")
        self._names: dict[str, str] = {}
        self._recursive: list[str] = []

    def finish(self, start: str) -> str:
        named = (f"{name}: {body}" for body, name in self._names.items())
        return "\n".join([_OPTIONS, f"start: {start}", *named, *self._recursive])

    def rule(self, body: str) -> str:
        return self._names.setdefault(f"({body})", f"r{len(self._names)}")

    def recursive_rule(self, body: Callable[[str], str]) -> str:
        """`body` is given the rule's own name."""
        index = len(self._recursive)
        self._recursive.append("")
        self._recursive[index] = f"n{index}: {body(f'n{index}')}"
        return f"n{index}"

    def either(self, options: Iterable[str]) -> str:
        return self.rule(" | ".join(options))

    def lexeme(self, body: str) -> str:
        return self._names.setdefault(body, f"L{len(self._names)}")

    def json(self, schema: Schema, strict: bool = True) -> str:
        """Unless `strict`, keywords that llguidance cannot enforce are passed over."""
        options = {**_LAYOUT, "lenient": not strict, "coerce_one_of": not strict}
        body = "%json " + json.dumps({**schema, "x-guidance": options}, ensure_ascii=False)
        return self._names.setdefault(body, f"j{len(self._names)}")

    def literal(self, text: str, after: str = "") -> str:
        """Fixed text, with its special tokens named by id.

        `after` is a lexeme that comes first. The two become one, since the lexer cannot go back to find where free
        text ended.
        """
        first, *rest = self._splitter.split(text)
        parts = [self.lexeme(f"({after}) {quoted(first)}" if first else after)] if after else []
        for piece in filter(None, rest if after else [first, *rest]):
            parts.append(f"<[{self._special_tokens[piece]}]>" if piece in self._special_tokens else quoted(piece))
        return " ".join(parts)


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def regex(pattern: str) -> str:
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern, 'dw')}/" if pattern else '""'


def without(lexeme: str, markers: Iterable[str]) -> str:
    """The texts of `lexeme` in which no marker is spelled out, since the parser would take it for the real one."""
    return f"({lexeme}) & ~({ANY_TEXT} ({' | '.join(map(quoted, markers))}) {ANY_TEXT})"
