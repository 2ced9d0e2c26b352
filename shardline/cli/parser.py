"""The argparse parser of every command. It takes vLLM's spellings too. No error quotes a value: it may be a key."""

import argparse
import logging
import re
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import Any, NoReturn

from shardline.config.flags import Flag, Shape
from shardline.errors import ConfigError

log = logging.getLogger(__name__)

_TRUTH = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
_LONG_FLAG = re.compile(r"--([a-zA-Z][\w.+-]*(=.*)?)?", re.DOTALL)
_ACTIONS: dict[Shape, dict[str, Any]] = {
    "switch": {"action": argparse.BooleanOptionalAction},
    "value": {"action": "append", "nargs": 1},
    "object": {"action": "append", "nargs": 1},
    "list": {"action": "append", "nargs": "+"},
    "optional": {"action": "append", "nargs": "?", "const": ""},
}


def read_switch(name: str, text: str) -> tuple[str, bool]:
    """The switch that `--name` or `--no-name` sets, and whether this text turns it on."""
    flag = re.sub("^--no-", "--", name)
    if (truth := _TRUTH.get(text.strip().lower())) is None:
        raise ConfigError(f"{flag} is a switch; its value must be true or false.")
    return flag, truth == (flag == name)


class Parser(argparse.ArgumentParser):
    def __init__(self, flags: Iterable[Flag], hidden: Mapping[str, Shape], aliases: Mapping[str, str], **text: Any):
        """`hidden` are flags that --help leaves out. An alias stands for a flag, or for a dotted key of one."""
        super().__init__(add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS, **text)
        self.shapes: dict[str, Shape] = {}
        self._aliases, groups = dict(aliases), dict[str, Any]()
        for flag in flags:
            if flag.group not in groups:
                groups[flag.group] = self.add_argument_group(flag.group)
            options = {"help": flag.help} | ({} if flag.shape == "switch" else {"metavar": flag.placeholder})
            if flag.default and isinstance(flag.default, str | int | float):
                options["help"] += f" Default: {'on' if flag.default is True else flag.default}."
            self._add(groups[flag.group], flag.shape, flag.name, *filter(None, [flag.short]), **options)
            self._aliases |= {flag.short: flag.name} if flag.short else {}
        for name in hidden.keys() - self.shapes.keys():
            self._add(self, hidden[name], name, help=argparse.SUPPRESS)

    def _add(self, group: Any, shape: Shape, name: str, *short: str, **options: Any) -> None:
        group.add_argument(name, *short, dest=name, **_ACTIONS[shape], **options)
        self.shapes |= dict.fromkeys([name, f"--no-{name[2:]}"] if shape == "switch" else [name], shape)

    def error(self, message: str) -> NoReturn:
        """After `_respell`, all that argparse can find wrong is a flag without its value."""
        raise ConfigError(f"{re.split('[ :/]', message)[1]} needs a value.")

    def read(self, words: list[str]) -> tuple[dict[str, list[list[str]]], list[str]]:
        """The texts of each use of each flag, and the other words. A switch's text is "true" or "false"."""
        end = words.index("--") if "--" in words else len(words)
        found, others = self.parse_known_args(self._respell(words[:end]))
        uses = {}
        for name, given in vars(found).items():
            given = [str(given).lower()] if isinstance(given, bool) else given
            uses[name] = [[use] if isinstance(use, str) else use for use in given]
            if not all(uses[name]):  # Some releases of argparse drop the value of `--flag=--`.
                raise ConfigError(f"{name} needs a value.")
        return uses, others + words[end + 1 :]

    def _respell(self, words: list[str]) -> list[str]:
        """Write each flag in the one form that argparse knows."""
        plain: list[str] = []
        for word in words:
            awaited = plain and self.shapes.get(plain[-1]) in ("value", "object", "list")
            if not word.startswith("-") or word == "-":
                plain.append(word)
            elif awaited and not _LONG_FLAG.fullmatch(word):  # A value that starts with a dash.
                plain[-1] += f"={word}"
            else:
                spelt, joined, value = word.partition("=")
                if word[:2] in self._aliases and spelt.partition(".")[0] not in self._aliases:
                    spelt, joined, value = word[:2], "=", word[2:]  # Such as -O3.
                if self.shapes[name := self.look_up(spelt)] == "switch":
                    name, on = read_switch(name, value if joined else "true")
                    plain.append(name if on else f"--no-{name[2:]}")
                else:
                    plain.append(name + joined + value)
        return plain

    def look_up(self, spelt: str) -> str:
        """A flag's full name, with its dotted keys. Each such key becomes a flag of its own."""
        name, *keys = spelt.split(".")
        name = self._complete(name.replace("_", "-"))
        flag, *inner = self._aliases.get(name, name).split(".")
        if keys and self.shapes[flag] != "object":
            raise ConfigError(f"{flag} is not a JSON object, so it has no keys to set with a dot.")
        if "" in keys or "+" in keys:
            raise ConfigError(f"{spelt} has an empty key. Write it as {flag}.KEY VALUE.")
        if (name := ".".join([flag, *inner, *keys])) not in self.shapes:
            self._add(self, "value", name)
        return name

    def _complete(self, name: str) -> str:
        known = sorted(flag for flag in (*self.shapes, *self._aliases) if "." not in flag)
        if name in known:
            return name
        # vLLM takes an unambiguous prefix, and commands such as `--tensor-parallel 8` rely on it.
        longer = [flag for flag in known if name.startswith("--") and flag.startswith(name)]
        if len(longer) == 1:
            log.info("Reading %s as %s.", name, longer[0])
            return longer[0]
        # The rest may be a value, even a key, that lost its separator.
        shown = re.split(r"[^\w-]", name)[0]
        if shown in known:
            raise ConfigError(f"{shown} is run together with its value. Separate the two.")
        bare = {flag.lstrip("-"): flag for flag in known}
        guesses = longer[:3] or [bare[close] for close in get_close_matches(shown.lstrip("-").lower(), bare, 1, 0.7)]
        advice = f"Did you mean {' or '.join(guesses)}?" if guesses else "See --help for those that there are."
        raise ConfigError(f"There is no flag {shown}. {advice}")
