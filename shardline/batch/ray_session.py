"""Joining the Ray cluster that runs the command as a job, or starting a private one on this machine."""

import logging
import os
import shutil
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

from shardline.batch.options import Options
from shardline.batch.reaper import reaping
from shardline.errors import ConfigError, UnavailableError

_LEAST_FREE_BYTES = 4 * 2**20
_PRIVATE_RAY_DEFAULTS = {
    "RAY_enable_metrics_collection": "0",  # Nothing would read them.
    "RAY_worker_niceness": "0",  # Or the model would give way to every other process.
    # Slower timers: when one of Ray's processes wakes, all of a CPU model's threads wait for the one displaced.
    "RAY_task_events_report_interval_ms": "0",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_raylet_check_gc_period_milliseconds": "1000",
    "RAY_object_manager_timer_freq_ms": "1000",
    "RAY_event_stats": "0",
}


@contextmanager
def ray_session(options: Options) -> Iterator[None]:
    """Connect to Ray for the block. Nothing may have imported Ray before: it reads its variables then."""
    address = os.environ.get("RAY_ADDRESS")  # The Jobs API sets it.
    if address:
        with _connected(address, options):
            yield
        return
    _check_room()
    try:
        with reaping(), _connected(None, options):
            yield
    except UnavailableError:
        _check_room()  # On a full disk, Ray's processes die or time out without saying why.
        raise


def _check_room() -> None:
    folder = os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or "/tmp"
    if os.path.isdir(folder) and shutil.disk_usage(folder).free < _LEAST_FREE_BYTES:
        raise ConfigError(f"The disk of {folder}, where Ray keeps its logs, is full. Free space, or set RAY_TMPDIR.")


@contextmanager
def _connected(address: str | None, options: Options) -> Iterator[None]:
    on_sigterm = signal.getsignal(signal.SIGTERM)
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"  # Or a thread of a failed job could start Ray anew after its shutdown.
    os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")  # At "error", Ray's core complains of Ray Data's actors.
    if not address:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # Despite its name, this keeps Ray on loopback.
        os.environ.update(_PRIVATE_RAY_DEFAULTS | os.environ.copy())
    import ray
    import ray.data

    # Ray Data would print each plan, and each failure as a page of tracebacks. Its own log files still have them.
    data_log = logging.getLogger("ray.data")
    data_log.handlers = [handler for handler in data_log.handlers if handler.name != "console"]
    logging.raiseExceptions = False  # Or each entry that a full disk has no room for would print a traceback.
    try:
        with _quietly():
            if address:
                ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
            else:
                _start_local(options)
    except ConnectionError as error:
        raise ConfigError(f"Cannot join the Ray cluster in RAY_ADDRESS: {error}") from error
    except Exception as error:  # Ray raises the bare class when a machine is too busy for it to start in time.
        raise UnavailableError(f"Ray did not start: {error}") from error
    signal.signal(signal.SIGTERM, on_sigterm)  # Ray has put in its own.
    try:
        yield
    except (ray.exceptions.RayError, OSError) as error:  # Ray Data raises the second when it cannot write its log.
        raise UnavailableError(f"Ray failed: {error}") from error
    finally:
        ray.shutdown()


@contextmanager
def _quietly() -> Iterator[None]:
    """Ray's core announces its settings straight to standard error. What goes wrong comes as an exception."""
    stderr = os.dup(2)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)


def _start_local(options: Options) -> None:
    import psutil
    import ray
    from ray._private.node import Node

    settings = options.settings
    ranks = settings.total_ranks
    # Even with no dashboard and no reporting, Ray starts a process whose one job is to ask cloud metadata services
    # where it runs. There is no setting against it, nor against the autoscaler and the log relay, which would idle.
    unwanted = dict.fromkeys(("start_api_server", "start_monitor", "start_log_monitor"), mock.DEFAULT)
    with mock.patch.multiple(Node, create=True, **unwanted):
        ray.init(
            "local",
            # Like `serve`, this lets ranks share cores.
            num_cpus=ranks if ranks > (psutil.cpu_count() or 1) else None,
            include_dashboard=False,
            logging_level=logging.ERROR,
            log_to_driver=False,
        )
