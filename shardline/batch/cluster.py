"""A job's own coordinator and workers: the first beside the driver, and each gang in a placement group."""

import logging
import secrets
import socket
import sys
import time
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray.data._internal.execution import streaming_executor_state
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from shardline.batch.options import Options, settings_flags
from shardline.batch.placement import gang_shapes
from shardline.batch.sender import Server
from shardline.config.settings import Device, Settings
from shardline.errors import ConfigError, UnavailableError
from shardline.system.child import Child
from shardline.system.gpus import explain_broken_driver, find_gpus

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_CONNECT_SECONDS = 30.0
_STEADY_SECONDS = 300.0  # A worker that ran this long was not failing in a loop.


class _Worker:
    """The actor that holds a gang's share of one node, and runs `shardline worker` there."""

    def run(self, coordinator: str, args: list[str], environment: dict[str, str]) -> str | None:
        """Returns once the worker has ended: with its reason if it gave up, and with None if a signal ended it."""
        host, _, port = coordinator.rpartition(":")
        try:  # The worker itself would wait for ever.
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        except OSError as error:
            return f"{_this_node()} cannot reach the coordinator at {coordinator} ({error}). Check the firewall."
        args = ["worker", f"--coordinator={coordinator}", *args]
        # The child inherits the CUDA_VISIBLE_DEVICES that Ray set. Its log goes to the actor's.
        child = Child(args, environment, lambda level, message: print(message, file=sys.stderr, flush=True))
        status = child.ended(wait_seconds=None) or 0
        return (child.last_error or f"It ended with status {status}.") if status > 0 else None


@dataclass
class _Bundle:
    """One bundle of a replica's placement group, and the worker that runs in it."""

    replica: int
    index: int
    actor: Any = None
    starting: Any = None  # A call that returns once the actor has started. None from then on.
    started_at: float = 0.0
    restarts: int = 0  # In a row.


class Cluster:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._api_key, self._join_token = secrets.token_urlsafe(), secrets.token_urlsafe()
        self._runs: dict[Any, _Bundle] = {}  # By the call that ends when the worker does.
        self._lost: dict[int, str] = {}  # Why each replica was given up. It keeps its GPUs, which may be the cause.
        self._resource, shapes = _plan(options)
        self._device: Device = "cuda" if self._resource == "GPU" else "cpu"
        self._coordinator = self._start_coordinator()
        self._groups = [placement_group([{self._resource: ranks} for ranks in shape], "PACK") for shape in shapes]
        self._usual_replan_seconds = streaming_executor_state.WAIT_FOR_TASK_COMPLETION_TIMEOUT_S
        if self._resource == "CPU":
            # Ray Data replans ten times a second, for 3% of a core. Only a fast model needs its parts that promptly.
            streaming_executor_state.WAIT_FOR_TASK_COMPLETION_TIMEOUT_S = 0.5

    def wait_until_serving(self) -> Server:
        """Loading has no deadline here, since the coordinator has its own for each stage."""
        self._wait_for_placement()
        deadline = time.monotonic() + self._options.start_seconds
        while self._coordinator.addresses.workers is None:
            self.check()
            if time.monotonic() > deadline:
                raise UnavailableError(f"The coordinator did not open its port in {self._options.start_seconds:g} s.")
            time.sleep(_POLL_SECONDS)
        for replica, group in enumerate(self._groups):
            for index in range(group.bundle_count):
                self._start_worker(_Bundle(replica, index))
        while (url := self._coordinator.addresses.http) is None:
            self._wait_for_placement()  # Again, if the gang's node has been lost meanwhile.
            self.check()
            time.sleep(_POLL_SECONDS)
        return self._options.server(url, self._api_key)

    def check(self) -> None:
        """Replace workers that were killed, and raise if the job cannot go on. Ray moves a lost node's bundles."""
        self._check_coordinator(0)
        for run in ray.wait(list(self._runs), num_returns=len(self._runs), timeout=0)[0] if self._runs else ():
            bundle = self._runs.pop(run)
            try:
                refusal, reason = ray.get(run), "A signal ended its worker."
            except ray.exceptions.RayError as error:
                refusal, reason = None, str(error)
            ray.kill(bundle.actor)
            bundle.restarts = 1 + (bundle.restarts if time.monotonic() - bundle.started_at < _STEADY_SECONDS else 0)
            if refusal is None and bundle.restarts <= self._options.settings.max_restarts:
                self._start_worker(bundle)
            else:
                self._give_up(bundle.replica, refusal or reason)
        for run, bundle in list(self._runs.items()):
            if self._is_overdue(bundle):
                ray.kill(self._runs.pop(run).actor)
                self._give_up(bundle.replica, self._options.late(f"start the actor of replica {bundle.replica}"))

    def close(self) -> None:
        streaming_executor_state.WAIT_FOR_TASK_COMPLETION_TIMEOUT_S = self._usual_replan_seconds
        self._coordinator.stop()  # Before its workers, whose loss it would report.
        for bundle in self._runs.values():
            ray.kill(bundle.actor)
        for group in self._groups:
            remove_placement_group(group)

    def _is_overdue(self, bundle: _Bundle) -> bool:
        """Whether its actor has still not started, though Ray has long had a place for it."""
        if bundle.starting is None or ray.wait([bundle.starting], timeout=0)[0]:
            bundle.starting = None
            return False
        if not _is_placed(self._groups[bundle.replica]):
            bundle.started_at = time.monotonic()
        return time.monotonic() - bundle.started_at > self._options.start_seconds

    def _give_up(self, replica: int, reason: str) -> None:
        self._lost.setdefault(replica, reason)
        if len(self._lost) == len(self._groups):
            self._check_coordinator(2)  # If it is ending too, it knows the root cause.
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
            device=self._device,
            host=Settings.host,
            port=0,
            grpc_port=0,
            ssl_certfile=None,
            ssl_keyfile=None,
            worker_host=_this_node(),
            worker_port=0,
            max_queued_requests=max(settings.max_queued_requests, self._options.rows_in_flight),
            max_queued_inputs=max(settings.max_queued_inputs, self._options.rows_in_flight),
        )
        flags = settings_flags(settings, without=("data_parallel_size", "log_format"))
        environment = {"SHARDLINE_API_KEY": self._api_key, "SHARDLINE_JOIN_TOKEN": self._join_token}
        return Child(["coordinator", *flags, "--", settings.model], environment, log.log)

    def _wait_for_placement(self) -> None:
        """Wait until one gang that has not been given up is placed. The others join when Ray finds room for them."""
        seconds = self._options.placement_timeout or self._options.settings.recovery_timeout
        began, told = time.monotonic(), False
        while not any(_is_placed(group) for replica, group in enumerate(self._groups) if replica not in self._lost):
            time.sleep(_POLL_SECONDS)
            self.check()
            if time.monotonic() - began > seconds:
                if self._lost:
                    raise UnavailableError(
                        f"No replica is left, and Ray found no free {self._resource}s for another in {seconds:g} s. "
                        f"{next(iter(self._lost.values()))}"
                    )
                raise UnavailableError(
                    f"Ray found no free {self._resource}s for a gang in {seconds:g} s. "
                    "See what holds them with `ray status`, or raise --placement-timeout."
                )
            if time.monotonic() - began > 15 and not told:
                log.info("Waiting up to %g s for Ray to find free %ss.", seconds, self._resource)
                told = True

    def _start_worker(self, bundle: _Bundle) -> None:
        group = self._groups[bundle.replica]
        resources, gang = group.bundle_specs[bundle.index], f"replica-{bundle.replica}"
        args = [f"--ranks={resources[self._resource]:g}", f"--device={self._device}"]
        args += [f"--gang={gang}", f"--name={gang}-{bundle.index}"]
        environment = {"SHARDLINE_JOIN_TOKEN": self._join_token}
        if self._resource == "CPU":  # Ray's own value is the actor's CPUs, which each rank would take.
            environment["OMP_NUM_THREADS"] = str(_cpu_threads(self._groups))
        actor = ray.remote(_Worker).options(
            num_cpus=resources.get("CPU", 0),
            num_gpus=resources.get("GPU", 0),
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, bundle.index),
        )
        bundle.actor, bundle.started_at = actor.remote(), time.monotonic()
        bundle.starting = bundle.actor.__ray_ready__.remote()
        self._runs[bundle.actor.run.remote(self._coordinator.addresses.workers, args, environment)] = bundle


def _this_node() -> str:
    return str(ray.util.get_node_ip_address())  # type: ignore[no-untyped-call]


def _is_placed(group: PlacementGroup) -> bool:
    return bool(ray.util.placement_group_table(group)["state"] == "CREATED")


def _live_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]


def _plan(options: Options) -> tuple[str, list[list[int]]]:
    """The resource of which each rank takes one, and each gang's shape."""
    settings, nodes = options.settings, [node["Resources"] for node in _live_nodes()]
    on_gpus = any(node.get("GPU") for node in nodes) if settings.device == "auto" else settings.device == "cuda"
    if settings.device == "auto" and not on_gpus and (problem := _explain_missing_gpus()):
        raise ConfigError(f"Ray reports no GPU. {problem} To run on the CPU instead, pass --device cpu.")
    resource = "GPU" if on_gpus else "CPU"
    sizes = [int(node.get(resource, 0)) for node in nodes]
    ranks, replicas, stages = settings.gang_size, settings.data_parallel_size, settings.pipeline_parallel_size
    if sum(sizes) < ranks * replicas and options.placement_timeout is None:
        if sum(sizes) >= ranks:
            fix = f"Pass -dp {sum(sizes) // ranks}"
        else:
            fewer = f"Pass -tp {sum(sizes)}{' -pp 1' * (stages > 1)} -dp 1"
            fix = fewer if sum(sizes) else "Pass --device cpu" if on_gpus else "Add a node"
        raise ConfigError(
            f"{settings.gang_flags} with -dp {replicas} needs {ranks * replicas} {resource}(s), and the Ray cluster "
            f"has {sum(sizes)}. {fix}, or --placement-timeout SECONDS if the cluster grows on demand."
        )
    return resource, gang_shapes(sizes, ranks, replicas, stages)


def _explain_missing_gpus() -> str | None:
    if gpus := find_gpus():
        return f"This machine has {len(gpus)}: check the --num-gpus of `ray start`."
    return explain_broken_driver()


def _cpu_threads(groups: list[PlacementGroup]) -> int:
    """Threads for each rank: its share of the most crowded node's cores."""
    ranks: Counter[str] = Counter()
    for group in groups:
        for index, node in ray.util.placement_group_table(group)["bundles_to_node_id"].items():
            ranks[node] += int(group.bundle_specs[index].get("CPU", 0))
    shares = [node["Resources"]["CPU"] // ranks[node["NodeID"]] for node in _live_nodes() if ranks[node["NodeID"]]]
    return max(1, int(min(shares, default=1)))
