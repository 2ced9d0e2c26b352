"""The stage of a Ray Data pipeline that answers rows, and the driver's watch over it.

One actor takes many blocks at once and feeds their rows through one queue, so the server stays full while a block
waits for its slowest row. It runs on the driver's node, where the coordinator's HTTP port is on loopback.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing, nullcontext, suppress
from typing import Any, NoReturn, TypeVar

import ray
import uvloop
from ray.data import ActorPoolStrategy, Dataset

from shardline.batch.board import Board, Notices
from shardline.batch.cluster import Cluster
from shardline.batch.options import Options
from shardline.batch.progress import Progress, Tally
from shardline.batch.rows import Outcome, Request
from shardline.batch.sender import Models, Sender, served_models
from shardline.errors import ShardlineError, UnavailableError
from shardline.system import background

log = logging.getLogger(__name__)

_Result = TypeVar("_Result")

_OPENING_SECONDS = 0.25
_REPORT_SECONDS = 1.0  # Every call through Ray takes a core from a model on the CPU.
_STOP_SECONDS = 10.0
_LEAST_OPEN_BLOCKS, _MOST_OPEN_BLOCKS = 64, 512


def beside_driver() -> dict[str, Any]:
    """Ray options to run on the driver's node. With no CPU: gangs may hold them all, and a head often has none."""
    return {"num_cpus": 0, "label_selector": {"ray.io/node-id": ray.get_runtime_context().get_node_id()}}


def open_blocks(options: Options) -> int:
    """How many blocks are being answered at once."""
    return min(max(options.rows_in_flight // 8, _LEAST_OPEN_BLOCKS), _MOST_OPEN_BLOCKS)


def stage_arguments(board: Any, options: Options) -> dict[str, Any]:
    """The arguments with which `map` or `map_batches` runs a subclass of Answerer."""
    pool = ActorPoolStrategy(
        size=1,
        max_tasks_in_flight_per_actor=open_blocks(options),
        max_concurrent_calls_per_actor=open_blocks(options),
        enable_true_multi_threading=True,
    )
    return {"compute": pool, "fn_constructor_args": (board, options), **beside_driver()}


def configure(dataset: Dataset) -> Dataset:
    context = dataset.context
    context.enable_progress_bars = context.print_on_execution_start = False
    context.execution_no_progress_timeout_s = -1  # Loading may take longer, and every wait here has its own deadline.
    return dataset


class Answerer:
    """Ray Data calls a subclass from many threads, each with a block. One more thread does all the sending."""

    def __init__(self, board: Any, options: Options) -> None:
        self.options = options
        self.board = board
        self._news = Tally()
        self._timed_until: float | None = None
        self._queue: asyncio.Queue[tuple[Request | Outcome, asyncio.Future[Outcome]]] = asyncio.Queue()
        self._loop = uvloop.new_event_loop()
        self._ended: Future[Any] = background.start(lambda: self._loop.run_until_complete(self._run()))

    def answer(self, work: Sequence[Request | Outcome]) -> list[Outcome]:
        answered = asyncio.run_coroutine_threadsafe(self._answer(work), self._loop)
        wait([answered, self._ended], return_when=FIRST_COMPLETED)
        return answered.result() if answered.done() else self._ended.result()

    async def _answer(self, work: Sequence[Request | Outcome]) -> list[Outcome]:
        entries = [(each, self._loop.create_future()) for each in work]
        for entry in entries:
            self._queue.put_nowait(entry)
        outcomes = [await future for _, future in entries]
        if self._queue.empty():  # It may be the last block, after which Ray Data ends the actor at once.
            self._post(None)
        return outcomes

    async def _run(self) -> NoReturn:
        while (serving := (await self._report(None)).serving) is None:
            await asyncio.sleep(_OPENING_SECONDS)
        server, served = serving
        try:
            async with Sender(server) as sender, asyncio.TaskGroup() as tasks:
                tasks.create_task(sender.watch())
                for _ in range(server.concurrency):
                    tasks.create_task(self._send(sender, served))
                while True:
                    await asyncio.sleep(_REPORT_SECONDS)
                    await self._report(sender.trouble)
        except ExceptionGroup as failures:
            if isinstance(first := failures.exceptions[0], ShardlineError):
                await self.board.fail.remote(first)
            raise first from None

    async def _send(self, sender: Sender, served: Models) -> None:
        while True:
            work, future = await self._queue.get()
            self._timed_until = self._timed_until or time.monotonic()
            outcome = await sender.send(work, served) if isinstance(work, Request) else work
            since, self._timed_until = self._timed_until, time.monotonic()
            self._news.seconds += self._timed_until - since
            self._news.count(outcome)
            future.set_result(outcome)

    async def _report(self, trouble: str | None) -> Notices:
        notices: Notices = await self._post(trouble)
        if notices.failure is not None:
            raise notices.failure
        return notices

    def _post(self, trouble: str | None) -> Any:
        news, self._news = self._news, Tally()
        return self.board.report.remote(news, trouble)


def execute(
    options: Options,
    pipeline: Callable[[Any], _Result],
    progress: Progress,
    check: Callable[[Models], None] = lambda served: None,
) -> _Result:
    """Run a pipeline, which is given the board for `stage_arguments`, and the server that it needs.

    They start side by side. Once the server is up, `check` may refuse it before any row is sent.
    """
    with closing(Cluster(options)) if options.endpoint is None else nullcontext() as cluster:
        board: Any = ray.remote(Board).options(**beside_driver()).remote()
        outcome = background.start(lambda: pipeline(board))
        try:
            server = cluster.wait_until_serving() if cluster else options.server()
            check(served := served_models(server, options.max_tokens))
            board.open.remote(server, served)
            _watch(options, cluster, board, lambda: bool(wait([outcome], _REPORT_SECONDS).done), progress)
            return outcome.result()
        except ray.exceptions.RayTaskError as error:
            raise _root_cause(error) from None
        finally:
            with suppress(ray.exceptions.RayError):
                board.fail.remote(UnavailableError("The job was stopped."))
                wait([outcome], _STOP_SECONDS)
                ray.kill(board)


def _watch(
    options: Options, cluster: Cluster | None, board: Any, finishes: Callable[[], bool], progress: Progress
) -> None:
    finished, trouble, reports = False, None, 0
    silent_seconds = 0.0  # Counted in turns of the loop, so that a suspended machine misses no deadline.
    progress.show(Tally())
    while not finished:
        finished = finishes()
        if cluster and not finished:
            cluster.check()
        try:
            notices: Notices = ray.get(board.read.remote(), timeout=options.start_seconds)
        except ray.exceptions.GetTimeoutError:
            raise UnavailableError(options.late("run the job's actors")) from None
        at_work = finished or (notices.reports > reports and not notices.awaits_reader)
        reports, silent_seconds = notices.reports, 0 if at_work else silent_seconds + _REPORT_SECONDS
        if silent_seconds > options.start_seconds:
            raise UnavailableError(options.late("run the stages that read and send the rows"))
        if notices.failure is not None:
            raise notices.failure
        if notices.trouble is not None and trouble is None:
            log.warning("Rows will be sent again: %s", notices.trouble)
        trouble = notices.trouble
        progress.show(notices.tally)


def _root_cause(error: BaseException) -> BaseException:
    """The ShardlineError that Ray has wrapped, if there is one."""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, ShardlineError) and not isinstance(cause, ray.exceptions.RayTaskError):
            return cause
        cause = getattr(cause, "cause", None) or cause.__cause__
    return error
