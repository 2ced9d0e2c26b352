"""The process that checks untrusted grammars: it indexes the vocabulary once, then forks a child for each grammar.

Its stdin is a socket. It reads a pickled `Grammars` there, answers with one byte, and then receives a socket for each
child. A child reads its CPU limit and a `GrammarSource`, and answers in JSON, or dies with no answer at one of its
limits. Each process ends when its socket closes.
"""

import gc
import json
import os
import pickle
import resource
import signal
import socket
import sys
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path

from shardline.contracts.grammar_tokens import CHECK_STACK_BYTES
from shardline.coordinator.front.grammar.builder import Grammars, GrammarSource
from shardline.errors import InvalidRequestError

MAX_MEMORY_BYTES = 256 * 2**20

_OVERHEAD_BYTES = 8 * 2**20  # A child touches this much for any grammar, mostly llguidance's code.
_RSS_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024


def main() -> None:
    control = socket.socket(fileno=0)
    with control.makefile("rb") as reader:
        grammars: Grammars = pickle.load(reader)
    with suppress(InvalidRequestError):  # Each child then gives the reason.
        grammars.tokens()
    gc.disable()  # A collection would copy the pages that a child shares.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel reaps the children.
    threading.stack_size(CHECK_STACK_BYTES)
    control.sendall(b".")
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as client:
            if os.fork() == 0:
                try:
                    control.close()
                    _serve(grammars, client)
                finally:
                    os._exit(0)


def _serve(grammars: Grammars, client: socket.socket) -> None:
    """Returns when the client leaves."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # A crash may print the client's text.
    _limit(resource.RLIMIT_CORE, 0)
    if sys.platform == "linux":
        pages = int(Path("/proc/self/statm").read_text().split()[0])
        _limit(resource.RLIMIT_AS, pages * resource.getpagesize() + MAX_MEMORY_BYTES)
    seconds, source = pickle.load(client.makefile("rb"))
    signal.setitimer(signal.ITIMER_PROF, seconds)  # SIGPROF kills the process, even inside llguidance.

    def reply() -> None:
        try:
            answer = _answer(grammars, source)
            signal.setitimer(signal.ITIMER_PROF, 0)
            client.sendall(json.dumps(answer).encode())
        finally:
            os._exit(0)

    threading.Thread(target=reply).start()
    client.recv(1)


def _answer(grammars: Grammars, source: GrammarSource) -> dict[str, object]:
    started, before = time.process_time(), _peak_bytes()
    try:
        grammar = grammars.build(source)
    except InvalidRequestError as error:
        return {"refusal": str(error), "field": error.field}
    except (MemoryError, RecursionError):
        return {}
    except Exception as error:  # Its message may quote the client's text, so it is left out.
        return {"bug": "".join(traceback.format_tb(error.__traceback__)) + type(error).__name__}
    size_bytes = max(0, _peak_bytes() - before - _OVERHEAD_BYTES)
    return {"grammar": grammar, "seconds": time.process_time() - started, "size_bytes": size_bytes}


def _peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _RSS_UNIT_BYTES


def _limit(kind: int, most: int) -> None:
    with suppress(ValueError):  # A lower limit is in force already.
        resource.setrlimit(kind, (most, most))


if __name__ == "__main__":
    with suppress(ConnectionError, EOFError, pickle.UnpicklingError):  # The server has gone.
        main()
