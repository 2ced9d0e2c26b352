"""Reading a client's own grammar, in Lark or in EBNF."""

import json
import re
from collections.abc import Iterator
from functools import cache

from shardline.coordinator.front.fields import brief
from shardline.coordinator.front.text.schemas import UnsupportedSchemaError

_TOKEN = re.compile(
    r"""\s+ | //.* | \#.*
    | ( "(?:[^"\\\n]|\\.)*+(?:"i?)?  # An unclosed string or regex is a token too, or scanning would be quadratic.
    | /(?:[^/\\\n]|\\.)++(?:/[imsux]*)?
    | %?[A-Za-z_](?:\w|-(?!>))* | [0-9]+ | \.\. | -> | \S )""",
    re.VERBOSE,
)
_HEAD = re.compile(r"^[ \t]*(?:[?!]?([A-Za-z_][\w-]*+)(?:\.-?\d+)?[ \t]*+:|(%\w+))", re.MULTILINE)
_REPEAT = re.compile(r"([?*+])|~ (\d+)(?: \.\. (\d+))?|\{ (\d*) ?(,?) ?(\d*) ?\}")

_MOST_CHARACTERS = 500_000  # Of all the rules' regexes together.
# Recursion is unrolled to the least depth, and then on while the regex stays small.
_LEAST_DEPTH, _MOST_DEPTH, _SMALL_REGEX_PARTS = 2, 16, 1024

# What `%import common.NAME` gives.
_EXPONENT = "[eE][+-]?[0-9]+"
_DECIMAL = r"[0-9]+\.[0-9]*|\.[0-9]+"
_FLOAT = f"[0-9]+{_EXPONENT}|({_DECIMAL})({_EXPONENT})?"
_NUMBERS = {"INT": "[0-9]+", "FLOAT": _FLOAT, "NUMBER": f"{_FLOAT}|[0-9]+"}
_COMMON = {
    **_NUMBERS,
    **{f"SIGNED_{name}": f"[+-]?({number})" for name, number in _NUMBERS.items()},
    "DECIMAL": _DECIMAL,
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "ESCAPED_STRING": r'"([^"\\\n]|\\.)*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[a-zA-Z]",
    "WORD": "[a-zA-Z]+",
    "CNAME": "[a-zA-Z_][a-zA-Z0-9_]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(\r?\n)+",
}


def regex_parts(pattern: str) -> int:
    """Its groups and quantifiers, at most."""
    return sum(map(pattern.count, "?*{("))


@cache  # For the life of one check's process.
def as_lark(grammar: str) -> str:
    """Raises UnsupportedSchemaError."""
    from llguidance import LLMatcher
    from llguidance.gbnf_to_lark import gbnf_to_lark

    lark = grammar
    if re.search(r"^[ \t]*root\s*::=", grammar, re.MULTILINE):
        try:
            lark = gbnf_to_lark(grammar)
        except Exception as error:  # It raises nothing narrower.
            raise UnsupportedSchemaError(f"invalid EBNF: {' '.join(str(error).split())[:300]}") from None
    if not any(name == "start" for name, _ in _definitions(lark)):
        raise UnsupportedSchemaError("it needs a rule 'start:' in Lark, or 'root ::=' in EBNF")
    # Alone it must be whole, or its brackets could close the grammar around it.
    if fault := LLMatcher.validate_grammar(json.dumps({"grammars": [{"lark_grammar": lark}]})):
        raise UnsupportedSchemaError(" ".join(re.split(r"\n *\d+ \|", fault)[0].split())[:300])
    return lark


def lexeme_parts(lark: str) -> Iterator[int]:
    """The `regex_parts` of each definition, with the terminals that a terminal names written out."""
    bodies: dict[str, list[str]] = {}
    for name, tokens in _definitions(lark):
        bodies.setdefault(name, []).extend(tokens)

    @cache
    def parts(name: str) -> int:
        inner = (token for token in bodies[name] if name.isupper() and token.isupper() and token in bodies)
        own = (token for token in bodies[name] if not token.startswith('"') or "%json" in bodies[name])
        return min(sum(regex_parts(token) + (token == "[") for token in own) + sum(map(parts, inner)), 10**9)

    return map(parts, bodies)


def as_regex(lark: str) -> str:
    """A regex whose every match the grammar allows. Raises UnsupportedSchemaError.

    Unlike a grammar, a regex can be enforced inside a string of any syntax for calls, whatever that escapes.
    """
    try:
        return _Unroller(lark).unroll()
    except RecursionError:
        raise UnsupportedSchemaError("it is nested too deeply") from None


def _definitions(lark: str) -> Iterator[tuple[str, list[str]]]:
    """Each rule, terminal and directive, with the tokens of its body."""
    before, *pieces = _HEAD.split(lark)
    for name, directive, body in zip(["", *pieces[::3]], ["", *pieces[1::3]], [before, *pieces[2::3]], strict=True):
        if (tokens := list(filter(None, _TOKEN.findall(body)))) or name:
            yield name or directive, tokens


class _Unroller:
    """Each pass writes every rule in terms of the last, so a recursive one gains a level. None matches nothing."""

    def __init__(self, lark: str) -> None:
        self._bodies: dict[str, list[str]] = {"%ignore": []}
        for name, tokens in _definitions(lark):
            if name == "%ignore":
                self._bodies[name] += ["|", *tokens] if self._bodies[name] else tokens
            elif name == "%import" and tokens[:2] == ["common", "."] and "".join(tokens[2:3]) in _COMMON:
                self._bodies[tokens[-1]] = [f"/{_COMMON[tokens[2]]}/"]
            elif not name or name.startswith("%") or name in self._bodies:
                raise UnsupportedSchemaError(f"{brief(' '.join([name, *tokens[:3]]).strip())} is not supported here")
            else:
                self._bodies[name] = tokens
        self._regexes: dict[str, str | None] = {}
        self._visited: set[str] = set()
        self._characters = 0
        self._literal = cache(_literal)  # Each pass reads them all again.

    def unroll(self) -> str:
        best = None
        for depth in range(_MOST_DEPTH):
            self._visited, self._characters = set(), 0
            try:
                whole = self._named("start")
            except OverflowError:
                if depth < _LEAST_DEPTH:
                    raise UnsupportedSchemaError("it is too large once its rules are written out") from None
                break
            if depth >= _LEAST_DEPTH and best and (whole == best or regex_parts(whole or "") > _SMALL_REGEX_PARTS):
                break
            best = whole
        if best is None:
            raise UnsupportedSchemaError("no text can satisfy it")
        return best

    def _named(self, name: str) -> str | None:
        if name not in self._bodies:
            raise UnsupportedSchemaError(f"it does not define {brief(name)}")
        if name not in self._visited:
            self._visited.add(name)
            tokens = self._bodies[name][::-1]  # A stack.
            self._regexes[name] = self._alternatives(tokens, name, is_outermost=True)
            if tokens:
                raise UnsupportedSchemaError(f"{brief(name)} has a stray {brief(tokens[-1])}")
        return self._regexes.get(name)

    def _alternatives(self, tokens: list[str], rule: str, is_outermost: bool = False) -> str | None:
        """Direct left recursion, Lark's way to write a list, becomes a loop and so has no bound."""
        options, tails = list[str | None](), list[str | None]()
        while True:
            loops = is_outermost and tokens[-1:] == [rule] and not _REPEAT.match(" ".join(tokens[-2:-7:-1]))
            del tokens[len(tokens) - loops :]
            (tails if loops else options).append(self._sequence(tokens, rule))
            if tokens[-1:] != ["|"]:
                break
            tokens.pop()
        first, tail = _either(options), _either(tails)
        return f"{first}({tail})*" if first is not None and tail else first

    def _sequence(self, tokens: list[str], rule: str) -> str | None:
        parts = []
        while tokens and tokens[-1] not in "|)]":
            if tokens[-1] == "->":  # An alias only names a node of the parse tree.
                del tokens[-2:]
                continue
            parts.append(part := _repeated(self._atom(tokens, rule), tokens))
            self._characters += len(part or "")
            if self._characters > _MOST_CHARACTERS:
                raise OverflowError
        return None if None in parts else "".join(filter(None, parts))

    def _atom(self, tokens: list[str], rule: str) -> str | None:
        token = tokens.pop()
        if token in ("(", "["):
            inner = self._alternatives(tokens, rule)
            if tokens[-1:] != [")" if token == "(" else "]"]:
                raise UnsupportedSchemaError(f"{brief(rule)} does not close a {token!r}")
            tokens.pop()
            return inner if token == "(" else f"({inner})?" if inner else ""
        atom: str | None
        if token[0] == '"' and tokens[-1:] == [".."] and len(tokens) > 1:
            atom = f"[{self._literal(token)}-{self._literal(tokens[-2])}]"
            del tokens[-2:]
        elif token[0] == '"':
            atom = f"(?i:{self._literal(token[:-1])})" if token.endswith("i") else self._literal(token)
        elif re.fullmatch(r"/.+/[imsux]*", token):
            pattern, _, flags = token[1:].rpartition("/")
            atom = f"(?{flags}:{pattern})" if flags else f"({pattern})"
        elif token[0].isalpha() or token[0] == "_":
            atom = self._named(token)
            if not token.isupper():
                return atom
        else:
            raise UnsupportedSchemaError(f"{brief(token)} in {brief(rule)} is not supported here")
        if atom is None or rule.isupper() or rule == "%ignore" or not self._bodies["%ignore"]:
            return atom
        return f"({self._named('%ignore')})*{atom}"


def _either(options: list[str | None]) -> str | None:
    possible = [option for option in options if option is not None]
    return f"({'|'.join(possible)})" if len(possible) > 1 else next(iter(possible), None)


def _repeated(atom: str | None, tokens: list[str]) -> str | None:
    if not (tokens and tokens[-1] in "?*+~{") or not (repeat := _REPEAT.match(" ".join(tokens[:-6:-1]))):
        return atom
    del tokens[-len(repeat[0].split()) :]
    sign, least, most, low, comma, high = repeat.groups("")
    quantifier = sign or (f"{{{least},{most or least}}}" if least else f"{{{low or 0}{comma}{high}}}")
    if atom is None:
        return "" if quantifier.startswith(("?", "*", "{0")) else None
    return f"({atom}){quantifier}"


def _literal(token: str) -> str:
    try:
        text: str = json.loads(re.sub(r"\\x(..)|(\\.)", lambda escape: escape[2] or rf"\u00{escape[1]}", token))
        text.encode()
    except (ValueError, TypeError, AttributeError):
        raise UnsupportedSchemaError(f"{brief(token)} is not a valid string") from None
    return re.sub(r"[^\w \x80-\U0010ffff]", lambda mark: rf"\x{ord(mark[0]):02x}", text)
