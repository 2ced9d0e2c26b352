"""Starting our own modules as child processes that end with their parent."""

import ctypes
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import shardline

# -P keeps the working directory off the path, where a user's own `torch.py` or `kernels/` would shadow ours.
PYTHON_MODULE = (sys.executable, "-P", "-m")
_PR_SET_PDEATHSIG = 1
_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None  # Loaded now, since that is unsafe after a fork.


def die_with_parent() -> None:
    """Have Linux kill this process when its parent ends, even if it is stopped or stuck."""
    if _LIBC:
        _LIBC.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def spawn(module: str, *args: str, env: Mapping[str, str] = {}, **options: Any) -> subprocess.Popen[bytes]:
    """Run a module out of reach of the terminal's Ctrl-C. Its stdin closes when this process ends, even by SIGKILL."""
    command, env = [*PYTHON_MODULE, module, *args], {**child_environment(), **env}
    return subprocess.Popen(command, env=env, start_new_session=True, **{"stdin": subprocess.PIPE, **options})


def end_when_stdin_closes() -> None:
    """In a child of `spawn`: kill it and its descendants once the parent ends or closes the pipe."""
    import psutil

    def watch() -> None:
        os.read(0, 1)
        this = psutil.Process()
        for process in (*this.children(recursive=True), this):
            with suppress(psutil.Error):
                process.kill()

    threading.Thread(target=watch, daemon=True).start()


def child_environment() -> dict[str, str]:
    """The environment for a process that is started with `PYTHON_MODULE`."""
    # A rank's children never use gRPC, whose fork handlers would only log a line at each launch.
    environment = {"GRPC_ENABLE_FORK_SUPPORT": "0", "GRPC_VERBOSITY": "NONE", **os.environ}
    environment.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # Its warnings give a page of stack for each lost peer.
    # OpenMP's threads spin for milliseconds by default. On busy cores they spin for one that is not running.
    environment.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    package_root = Path(shardline.__file__).parent.parent.resolve()
    # `python -m shardline` in a checkout finds the package through the very entry that -P removes.
    if Path(sys.path[0]).resolve() == package_root:
        paths = [str(package_root), environment.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    return environment


def installed_version(package: str) -> str | None:
    with suppress(PackageNotFoundError):
        return version(package)
    return None
