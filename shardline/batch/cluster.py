"""A job's own coordinator and workers: the first beside the driver, and each gang in a placement group."""

import logging
import re
import secrets
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from shardline.batch.child import Child
from shardline.batch.options import Options, settings_flags
from shardline.batch.placement import gang_shapes
from shardline.batch.sender import Server
from shardline.errors import ConfigError, UnavailableError

log = logging.getLogger(__name__)

_JOINING = re.compile(r"Workers join at (\S+?)\.?(?:\s|$)")
_SERVING = re.compile(r"Serving .* at (http://\S+) and grpc://\S+")
_POLL_SECONDS = 0.1


class Endpoint:
    """A server that somebody else runs."""

    def __init__(self, options: Options) -> None:
        self._options = options

    def wait_until_serving(self) -> Server:
        return self._options.server()

    def check(self) -> None:
        """Raises ShardlineError if the server is known to be gone for good."""


class _Worker:
    """The actor that holds a gang's share of one node, and runs `shardline worker` there."""

    def run(self, args: list[str], environment: dict[str, str], restarts: int) -> str:
        """Returns only once the worker has ended for good, with the reason."""
        args = [*args, f"--advertise-address={_this_node()}"]
        for _ in range(1 + restarts):
            # The child inherits the CUDA_VISIBLE_DEVICES that Ray set. Its log goes to the actor's.
            child = Child(args, environment, lambda level, message: print(message, file=sys.stderr, flush=True))
            status = child.ended(wait_seconds=None)
            child.stop()
            if status is not None and status > 0:  # It gave up. A signal, or a drain, is worth another start.
                break
        return child.last_error or f"It ended with status {status}."


class Cluster(Endpoint):
    def __init__(self, options: Options, cleanup: ExitStack) -> None:
        super().__init__(options)
        self._api_key, self._join_token = secrets.token_urlsafe(), secrets.token_urlsafe()
        self._join_address: str | None = None
        self._url: str | None = None
        self._actors: list[Any] = []
        self._runs: dict[Any, int] = {}  # Each worker's call, and its replica.
        self._lost: set[int] = set()
        self._resource, shapes = _plan(options)
        self._device = "cuda" if self._resource == "GPU" else "cpu"
        self._groups: list[PlacementGroup] = []
        for shape in shapes:
            self._groups.append(placement_group([{self._resource: ranks} for ranks in shape], strategy="PACK"))
            cleanup.callback(remove_placement_group, self._groups[-1])  # Which ends its actors.
        self._coordinator = self._start_coordinator()
        cleanup.callback(self._coordinator.stop)

    def wait_until_serving(self) -> Server:
        """Loading has no deadline here, since the coordinator has its own for each stage."""
        self._wait_for_placement()
        while self._join_address is None:
            self.check()
            time.sleep(_POLL_SECONDS)
        self._start_workers()
        while self._url is None:
            self.check()
            time.sleep(_POLL_SECONDS)
        return self._options.server(self._url, self._api_key)

    def check(self) -> None:
        self._check_coordinator(0)
        for run in ray.wait(list(self._runs), num_returns=len(self._runs), timeout=0)[0] if self._runs else ():
            try:
                reason = ray.get(run)
            except ray.exceptions.RayError as error:
                reason = str(error)
            replica = self._runs.pop(run)
            self._lost.add(replica)
            if len(self._lost) == len(self._groups):
                self._check_coordinator(1)  # If it is ending too, it knows the root cause.
                raise UnavailableError(f"No replica is left. {reason}")
            log.warning("Going on without replica %d. %s", replica, reason)

    def _check_coordinator(self, wait_seconds: float) -> None:
        if (status := self._coordinator.ended(wait_seconds)) is not None:
            cause = self._coordinator.last_error if status > 0 else None
            raise UnavailableError(cause or f"The coordinator ended with status {status}.")

    def _start_coordinator(self) -> Child:
        settings = self._options.settings
        settings = replace(
            settings,
            device="cuda" if self._device == "cuda" else "cpu",
            port=0,
            grpc_port=0,
            worker_host=_this_node(),
            worker_port=0,
            max_queued_requests=max(settings.max_queued_requests, self._options.rows_in_flight),
        )
        flags = settings_flags(settings, without=("data_parallel_size", "log_format"))
        environment = {"SHARDLINE_API_KEY": self._api_key, "SHARDLINE_JOIN_TOKEN": self._join_token}
        return Child(["coordinator", *flags, "--", settings.model], environment, self._on_log)

    def _on_log(self, level: int, message: str) -> None:
        if found := _JOINING.match(message):
            self._join_address = found[1]
        elif found := _SERVING.match(message):
            self._url = found[1]
        else:
            log.log(level, "%s", message)

    def _wait_for_placement(self) -> None:
        """For the first gang. The others join when Ray finds room for them."""
        seconds = self._options.placement_timeout or self._options.settings.recovery_timeout
        placed, began, told = [group.ready() for group in self._groups], time.monotonic(), False
        while not ray.wait(placed, timeout=_POLL_SECONDS)[0]:
            self.check()
            if time.monotonic() - began > seconds:
                raise UnavailableError(
                    f"Ray found no free {self._resource}s for a gang in {seconds:g} s. "
                    "See what holds them with `ray status`, or raise --placement-timeout."
                )
            if time.monotonic() - began > 15 and not told:
                log.info("Waiting up to %g s for Ray to find free %ss.", seconds, self._resource)
                told = True

    def _start_workers(self) -> None:
        restarts = self._options.settings.max_restarts
        threads = _cpu_threads(self._groups)
        for replica, group in enumerate(self._groups):
            for index, bundle in enumerate(group.bundle_specs):
                ranks = int(bundle[self._resource])
                args = ["worker", f"--coordinator={self._join_address}", f"--ranks={ranks}", f"--device={self._device}"]
                args += [f"--gang=replica-{replica}", f"--name=replica-{replica}-{index}"]
                environment = {"SHARDLINE_JOIN_TOKEN": self._join_token}
                if self._resource == "CPU":  # Ray's own value is the actor's CPUs, which each rank would take.
                    environment["OMP_NUM_THREADS"] = str(threads)
                actor: Any = (
                    ray.remote(_Worker)
                    .options(
                        num_cpus=bundle.get("CPU", 0),
                        num_gpus=bundle.get("GPU", 0),
                        max_restarts=restarts,  # On another node, if its own is lost.
                        max_task_retries=restarts,
                        scheduling_strategy=PlacementGroupSchedulingStrategy(group, index),
                    )
                    .remote()
                )
                self._actors.append(actor)
                self._runs[actor.run.remote(args, environment, restarts)] = replica


@contextmanager
def open_server(options: Options) -> Iterator[Endpoint]:
    """Starts the job's own, unless it has an endpoint. Does not wait for it."""
    with ExitStack() as cleanup:
        yield Cluster(options, cleanup) if options.endpoint is None else Endpoint(options)


def _this_node() -> str:
    return str(ray.util.get_node_ip_address())  # type: ignore[no-untyped-call]


def _live_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]


def _plan(options: Options) -> tuple[str, list[list[int]]]:
    """The resource of which each rank takes one, and each gang's shape."""
    settings, nodes = options.settings, [node["Resources"] for node in _live_nodes()]
    on_gpus = any(node.get("GPU") for node in nodes) if settings.device == "auto" else settings.device == "cuda"
    resource = "GPU" if on_gpus else "CPU"
    sizes = [int(node.get(resource, 0)) for node in nodes]
    ranks, replicas = settings.tensor_parallel_size, settings.data_parallel_size
    if sum(sizes) < ranks * replicas and options.placement_timeout is None:
        if sum(sizes) >= ranks:
            fix = f"Pass -dp {sum(sizes) // ranks}"
        else:
            fix = f"Pass -tp {sum(sizes)} -dp 1" if sum(sizes) else "Pass --device cpu" if on_gpus else "Add a node"
        raise ConfigError(
            f"-tp {ranks} with -dp {replicas} needs {ranks * replicas} {resource}(s), and the Ray cluster has "
            f"{sum(sizes)}. {fix}, or --placement-timeout SECONDS if the cluster grows on demand."
        )
    return resource, gang_shapes(sizes, ranks, replicas)


def _cpu_threads(groups: list[PlacementGroup]) -> int:
    """Each rank's share of the most crowded node."""
    ranks: Counter[str] = Counter()
    for group in groups:
        for index, node in ray.util.placement_group_table(group)["bundles_to_node_id"].items():
            ranks[node] += int(group.bundle_specs[index].get("CPU", 0))
    shares = [node["Resources"]["CPU"] // ranks[node["NodeID"]] for node in _live_nodes() if ranks[node["NodeID"]]]
    return max(1, int(min(shares, default=1)))
