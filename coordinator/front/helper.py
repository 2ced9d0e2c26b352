"""A front's helper process, which reads and tokenises large requests.

Parsing and validating 16 MiB holds the GIL for hundreds of milliseconds, so a thread would stall every stream.
"""

import pickle
import subprocess
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import Any, TypeVar

from shardline.coordinator.front.served_model import ServedModel
from shardline.coordinator.front.text.tokenizer import Tokenizer
from shardline.errors import ShardlineError, UnavailableError
from shardline.system.process import spawn

_Result = TypeVar("_Result")


class Helper:
    """Started by the first large request, and again if it dies. It ends when its stdin closes."""

    def __init__(self, model: ServedModel) -> None:
        self._model = model
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        """As `run`, ahead of the first request."""
        with suppress(UnavailableError):
            self.run(_import_routes)

    def run(self, work: Callable[[ServedModel], _Result]) -> _Result:
        """Blocks, and is for one thread at a time. `work` and its result are pickled."""
        messages: list[object] = [work]
        if (process := self._process) is None or process.poll() is not None:
            process = self._process = spawn(__name__, stdout=subprocess.PIPE)
            messages.insert(0, self._model)
        assert process.stdin and process.stdout
        unpickler = pickle.Unpickler(process.stdout)  # It gives up the GIL for each frame that it reads.
        unpickler.persistent_load = lambda _: self._model.tokenizer  # type: ignore[method-assign]
        try:
            for message in messages:
                pickle.dump(message, process.stdin)
            process.stdin.flush()
            result: _Result | Exception = unpickler.load()
        except (OSError, EOFError, pickle.UnpicklingError):
            self.close()
            raise UnavailableError("The process that reads large requests has stopped. Try again.") from None
        if isinstance(result, Exception):
            raise result
        return result

    def close(self) -> None:
        if process := self._process:
            process.kill()
            process.wait()


def _import_routes(model: ServedModel) -> None:
    """Work refers to their modules, which take half a second to import."""
    import_module("shardline.coordinator.front.listeners")


class _ResultPickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> bool | None:
        """Detokenizers refer to the tokenizer, and the front has its own."""
        return isinstance(value, Tokenizer) or None


def main() -> None:
    model = pickle.load(sys.stdin.buffer)
    while True:
        work = pickle.load(sys.stdin.buffer)
        try:
            result = work(model)
        except ShardlineError as error:
            result = error
        except Exception as error:  # Its message may quote the client's text, which `Call.explain` then leaves out.
            result = RuntimeError("".join(traceback.format_exception(error)))
        _ResultPickler(sys.stdout.buffer).dump(result)
        sys.stdout.buffer.flush()
        del work, result


if __name__ == "__main__":
    with suppress(BrokenPipeError, EOFError, pickle.UnpicklingError):  # The front has gone.
        main()
