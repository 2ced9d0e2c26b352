"""Sets of modules, as quantisation configs list them: by name, by glob, or by a regular expression after `re:`."""

import re
from collections.abc import Iterable
from fnmatch import translate
from typing import NamedTuple

from shardline.checkpoint.config_fields import Fields


class ModuleNames(NamedTuple):
    names: frozenset[str]
    patterns: tuple[re.Pattern[str], ...] = ()

    @property
    def names_single_experts(self) -> bool:
        texts = (*self.names, *(pattern.pattern for pattern in self.patterns))
        return any(re.search(r"experts[\\.]+[\d(\[]", text) for text in texts)

    def match(self, module: str) -> bool:
        if any(pattern.match(module) for pattern in self.patterns):
            return True
        words = module.split(".") if self.names else []  # By whole words: mlp.gate is not mlp.gate_proj.
        runs = (".".join(words[start:stop]) for stop in range(len(words) + 1) for start in range(stop))
        return not self.names.isdisjoint(runs)


def read_module_names(config: Fields, key: str) -> ModuleNames:
    listed = config.values.get(key) or []
    if not isinstance(listed, list) or not all(isinstance(entry, str) for entry in listed):
        raise config.refuse(key, "it must be a list of module names")
    return parse_module_names(listed, config, key)


def parse_module_names(entries: Iterable[str], config: Fields, key: str) -> ModuleNames:
    """`config` and `key` are where they came from."""
    names, globs, expressions = set(), [], []
    for entry in entries:
        if entry.startswith("re:"):
            expressions.append(entry[3:])
        elif "*" in entry:
            globs.append(translate(entry))
        else:
            names.add(entry)
    try:
        return ModuleNames(frozenset(names), tuple(map(re.compile, expressions + ["|".join(globs)] * bool(globs))))
    except re.error as error:
        raise config.refuse(key, f"one of its patterns is broken ({error})") from error
