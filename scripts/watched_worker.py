"""A simulated worker that logs each time that it ends a step and finds no other there to run."""

import queue
import time

import simulated_worker

from shardline.v1.worker_pb2 import CoordinatorMessage
from shardline.worker.link import Link


class WatchedLink(Link):
    def receive(self, timeout: float | None = None) -> CoordinatorMessage:
        try:
            return super().receive(0)
        except queue.Empty:
            start = time.monotonic()
            message = super().receive(timeout)
            print(f"Waited from {start:.6f} to {time.monotonic():.6f}", flush=True)
            return message


if __name__ == "__main__":
    simulated_worker.Link = WatchedLink
    simulated_worker.main()
