"""Ranks with no process and no torch. They speak the real protocol over gRPC, and misbehave as they are told to."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import grpc

from shardline.contracts import worker as contract
from shardline.v1.worker_pb2 import Heartbeat, Hello, WorkerMessage
from shardline.v1.worker_pb2_grpc import GangStub
from tests.coordinator.fake_worker import FakeWorker

BLOCK_SIZE = 8


class ScriptedRank:
    """`ending` gives "dismissed", "died" or the reason for a refusal."""

    def __init__(self, address: str, hello: Hello, behaviour: str):
        self.hello, self.behaviour = hello, behaviour
        self.setup = None
        self.compiles, self.transfers = [], []
        self._heartbeat, self._outbox = Heartbeat(), SimpleQueue()
        self._worker = FakeWorker(BLOCK_SIZE)
        self.send(hello=hello)
        self.ending = asyncio.create_task(self._run(address))

    def send(self, **kind) -> None:
        if self.behaviour != "frozen":
            self._outbox.put_nowait(WorkerMessage(**kind))

    async def _run(self, address: str) -> str:
        metadata = [(contract.PROTOCOL_HEADER, str(contract.PROTOCOL))]
        options = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
        # Blocking, as a real rank's is. With grpc.aio, a write that meets a refusal replaces its reason.
        with ThreadPoolExecutor(1) as reader, grpc.insecure_channel(address, options) as channel:
            call = GangStub(channel).Join(iter(self._outbox.get, None), metadata=metadata)
            beating, loop = asyncio.create_task(self._beat()), asyncio.get_running_loop()
            try:
                while (message := await loop.run_in_executor(reader, next, call, None)) is not None:
                    if ending := await self._handle(message):
                        return ending
            except grpc.RpcError as error:
                return error.details()
            finally:
                beating.cancel()
                self._outbox.put(None)
        return "abandoned"

    async def _beat(self) -> None:
        while True:
            self.send(heartbeat=self._heartbeat)
            await asyncio.sleep(0.05)

    async def _handle(self, message) -> str | None:
        match message.WhichOneof("kind"), self.behaviour:
            case "dismiss", _:
                return "dismissed"
            case "ping", _:
                self.send(pong={})
            case "model", "freezes joining":
                self.send(prepared={"rendezvous": "127.0.0.1:1"})
                self.behaviour = "frozen"
            case "model", "downloads":
                pass
            case "model", _:
                self.send(prepared={"rendezvous": f"127.0.0.1:{self.hello.slot + 1}"})
            case "setup", "bad checkpoint":
                self.send(failure={"message": "A tensor is missing."})
            case ("setup", "dies loading") | ("step", "dies"):
                return "died"
            case ("setup", "freezes loading") | ("step", "freezes"):
                self.behaviour = "frozen"
            case ("setup", "never loads") | ("step", "stuck"):
                pass
            case "setup", _:
                self.setup = message.setup
                self.send(load_progress={"loaded_bytes": 1, "total_bytes": 10})
                sizes = {"capacity_blocks": 8 + self.hello.slot, "max_step_tokens": 64, "windows": [0]}
                self.send(loaded=sizes | {"device": "cpu", "block_bytes": 2**20, "most_host_bytes": 2**30})
            case "allocate", _:
                self.send(ready={"summary": f"{message.allocate.num_blocks} blocks"})
            case "compile", _:
                self.compiles.append(message.compile)
                self._worker.grammars[message.compile.slot] = message.compile.grammar
            case "transfer", _ if message.transfer.host_blocks:
                self._heartbeat.host_blocks = message.transfer.host_blocks - self.hello.slot
            case "transfer", _:
                self.transfers.append(message.transfer)
            case "step", "crashes":
                self.send(failure={"message": "KeyError: 7", "traceback": "Traceback: line 1"})
            case "step", "loses peer":
                self.send(failure={"message": "Connection reset.", "traceback": "in gloo", "secondary": True})
            case "step", "waits for peer":
                self._heartbeat.progress = 1
            case "step", "echoes":
                self.send(result={"step_id": message.step.id, "tokens": message.step.rows})
            case "step", _:
                await self._run_step(message.step)
        return None

    async def _run_step(self, step) -> None:
        for _ in range(25 if self.behaviour == "slow" else 0):
            self._heartbeat.progress += 1
            await asyncio.sleep(0.1)
        self._heartbeat.finished_step_id = step.id
        if self.setup.rank == 0:
            result = self._worker.run(step)
            result.step_id += self.behaviour == "miscounts"
            self.send(result=result)
