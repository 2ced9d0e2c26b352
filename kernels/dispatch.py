"""Kernel choice: which implementation runs an op at a given shape.

Each op's folder lists its implementations in its `__init__.py`. Those lists and this module import no torch, so `plan`
can ask about a GPU that is not here.
"""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pkgutil import resolve_name
from typing import Any, Generic, NamedTuple, TypeVar

from shardline.kernels.platform import Platform

Shape = TypeVar("Shape", bound=Hashable)  # All that an op's choice depends on, its weight format included.


def _always(shape: object, platform: Platform) -> bool:
    return True


@dataclass(frozen=True, eq=False)
class Implementation(Generic[Shape]):
    name: str  # In the log and in tuned tables.
    entry_point: str  # "module:function" under shardline.kernels. The function's first argument is a Launcher.
    supports: Callable[[Shape, Platform], bool] = _always
    preferred: Callable[[Shape, Platform], bool] = _always  # To those listed after it, unless a tuned table differs.
    needs_tiles: bool = False
    self_test: str = ""  # An entry point that takes a device, and says whether the implementation works on it.
    graphable: bool = True  # A CUDA graph can hold it: it never waits for the device.

    @cached_property
    def function(self) -> Callable[..., Any]:
        function: Callable[..., Any] = resolve_name(f"shardline.kernels.{self.entry_point}")
        return function


REFERENCE = Implementation[Any]("reference", "", graphable=False)


class Tuned(NamedTuple):
    """An entry of a tuned table."""

    implementation: str | None = None  # None leaves the choice to the op's own order.
    tiles: Any = None


Table = Mapping[Any, Tuned]


@dataclass(frozen=True, eq=False)
class Op(Generic[Shape]):
    name: str
    implementations: tuple[Implementation[Shape], ...]  # Fastest first.
    over_limit: Callable[[Shape], str | None] = lambda shape: None  # Why no kernel takes a shape, if none does.
    look_up: Callable[[Shape, Table, Platform], Tuned] = lambda shape, table, platform: Tuned()
    summarise: Callable[[list[Shape]], str] = lambda shapes: ""  # For the log: the shapes of one implementation.


def triton_op(module: str, name: str, over_limit: Callable[[Any], str | None] = lambda shape: None) -> Op[Any]:
    """An op with one implementation besides its reference."""
    return Op(name, (Implementation("Triton", f"{module}:{name}"),), over_limit)


def first_over_limit(**sizes: tuple[int, int]) -> str | None:
    """Each value is a size and its limit."""
    return next((f"{name} {size} is over {most}" for name, (size, most) in sizes.items() if size > most), None)


class KernelChoice(NamedTuple):
    implementation: Implementation[Any]
    tiles: Any = None
    reason: str | None = None  # Why the reference runs.


class Dispatcher:
    """Resolves each (op, shape) once. Warm-up meets every shape that steps have, so serving only looks choices up."""

    def __init__(
        self, platform: Platform, table: Table | None = None, device: object = None, force_reference: bool = False
    ) -> None:
        """Without a torch `device`, self-tests are taken to pass."""
        self.platform, self.table, self._device = platform, table or {}, device
        self.reference_reason = "--kernels reference" if force_reference else platform.triton_obstacle
        self.choices: dict[tuple[Op[Any], Any], KernelChoice] = {}

    @property
    def graphable(self) -> bool:
        return not self.reference_reason and all(choice.implementation.graphable for choice in self.choices.values())

    def resolve(self, op: Op[Shape], shape: Shape) -> KernelChoice:
        if (choice := self.choices.get((op, shape))) is None:
            choice = self.choices[op, shape] = self._choose(op, shape)
        return choice

    def usable(self, op: Op[Shape], shape: Shape) -> list[Implementation[Shape]]:
        return [each for each in op.implementations if each.supports(shape, self.platform) and self._works(each)]

    def labels(self) -> dict[str, str]:
        """What each op has resolved to so far."""
        shapes: dict[Op[Any], dict[str, list[Any]]] = {}
        for (op, shape), (implementation, _, reason) in self.choices.items():
            name = f"{implementation.name} ({reason})" if reason else implementation.name
            shapes.setdefault(op, {}).setdefault(name, []).append(shape)
        return {
            op.name: ", ".join(sorted(f"{name} {op.summarise(each)}".strip() for name, each in by_name.items()))
            for op, by_name in shapes.items()
        }

    def describe(self) -> str:
        """One line for the log."""
        if self.reference_reason:
            return f"reference ({self.reference_reason}) for all ops"
        named = [f"{label} for {op}" for op, label in sorted(self.labels().items()) if label != "Triton"]
        return "; ".join([*named, f"Triton for all {'other ops' if named else 'ops'}"])

    def _choose(self, op: Op[Shape], shape: Shape) -> KernelChoice:
        if reason := self.reference_reason or op.over_limit(shape):
            return KernelChoice(REFERENCE, reason=reason)
        name, tiles = op.look_up(shape, self.table, self.platform)
        usable = [each for each in self.usable(op, shape) if tiles or not each.needs_tiles]
        named = [each for each in usable if each.name == name]
        return KernelChoice((named or [each for each in usable if each.preferred(shape, self.platform)])[0], tiles)

    def _works(self, implementation: Implementation[Any]) -> bool:
        if not implementation.self_test or self._device is None:
            return True
        return bool(resolve_name(f"shardline.kernels.{implementation.self_test}")(self._device))
