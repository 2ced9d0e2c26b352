"""The ways in which vLLM lets a flag be written, read into one form."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from shardline.errors import ConfigError

log = logging.getLogger(__name__)

Shape = Literal["switch", "value", "optional", "list", "object"]

_TRUTH = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
_LONG_FLAG = re.compile(r"--([a-zA-Z][\w.+-]*(=.*)?)?", re.DOTALL)


@dataclass
class Given:
    """One use of a flag. A switch's one value is "true" or "false"."""

    flag: str
    shape: Shape
    values: list[str]
    keys: tuple[str, ...] = ()  # What followed its name after dots.
    negated: bool = False

    def switch(self, text: str) -> None:
        if (truth := _TRUTH.get(text.strip().lower())) is None:
            raise ConfigError(f"{self.flag} is a switch; its value must be true or false.")
        self.values = ["true" if truth != self.negated else "false"]


@dataclass(frozen=True)
class Vocabulary:
    shapes: Mapping[str, Shape]
    aliases: Mapping[str, str]  # To a flag, or to a dotted key of one.

    def look_up(self, spelt: str) -> Given:
        """Returns it with no values yet."""
        name, *keys = spelt.split(".")
        name = self._complete(name.replace("_", "-"))
        flag, *inner = self.aliases.get(name, name).split(".")
        if negated := flag not in self.shapes:
            flag = flag.replace("--no-", "--", 1)
        if keys and self.shapes[flag] != "object":
            raise ConfigError(f"{flag} is not a JSON object, so it has no keys to set with a dot.")
        if "" in keys or "+" in keys:
            raise ConfigError(f"{spelt} has an empty key. Write it as {flag}.KEY VALUE.")
        return Given(flag, self.shapes[flag], [], (*inner, *keys), negated)

    def read(self, words: list[str]) -> tuple[list[Given], list[str]]:
        """The flags of a command line, and its other words."""
        flags, others, rest = list[Given](), list[str](), list(words)
        while rest:
            word = rest.pop(0)
            if word == "--":
                return flags, others + rest
            if word.startswith("-") and word != "-":
                flags.append(self._take(word, rest))
            else:
                others.append(word)
        return flags, others

    def _take(self, word: str, rest: list[str]) -> Given:
        spelt, joined, value = word.partition("=")
        if word[:2] in self.aliases and len(name := spelt.partition(".")[0]) > 2 and name not in self.aliases:
            spelt, joined, value = word[:2], "=", word[2:]  # Such as -O3.
        given = self.look_up(spelt)
        if given.shape == "switch":
            given.switch(value if joined else "true")
        elif joined:
            given.values = [value]
        elif given.shape == "optional":
            given.values = [rest.pop(0)] if rest and not rest[0].startswith("-") else []
        elif not rest or _LONG_FLAG.fullmatch(rest[0]):
            raise ConfigError(f"{spelt} needs a value.")
        else:
            given.values = [rest.pop(0)]
            while given.shape == "list" and rest and not rest[0].startswith("-"):
                given.values.append(rest.pop(0))
        return given

    def _complete(self, name: str) -> str:
        negations = [f"--no-{flag[2:]}" for flag, shape in self.shapes.items() if shape == "switch"]
        known = [*self.shapes, *self.aliases, *negations]
        if name in known:
            return name
        # vLLM takes any start that only one flag has, and commands such as `--tensor-parallel 8` rely on it.
        longer = [flag for flag in known if name.startswith("--") and flag.startswith(name)]
        if len(longer) == 1:
            log.info("Reading %s as %s.", name, longer[0])
            return longer[0]
        from difflib import get_close_matches

        # The rest may be a value, even a key, that lost its separator.
        shown = re.split(r"[^\w-]", name)[0]
        if shown in known:
            raise ConfigError(f"{shown} is run together with its value. Separate the two.")
        bare = {flag.lstrip("-"): flag for flag in known}
        guesses = longer[:3] or [bare[close] for close in get_close_matches(shown.lstrip("-").lower(), bare, 1, 0.7)]
        advice = f"Did you mean {' or '.join(guesses)}?" if guesses else "See --help for those that there are."
        raise ConfigError(f"There is no flag {shown}. {advice}")
