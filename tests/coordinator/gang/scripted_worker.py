"""A worker process with no model. Its first argument lists each rank's behaviour, separated by commas."""

import argparse
import os
import queue
import signal
import threading
import time

import grpc

from shardline.v1 import worker_pb2, worker_pb2_grpc


def main() -> None:
    parser = argparse.ArgumentParser()
    for name in ("behaviours", "--coordinator", "--rank", "--ranks"):
        parser.add_argument(name)
    options = parser.parse_args()
    rank = int(options.rank)
    behaviour = options.behaviours.split(",")[rank]
    outbox = queue.SimpleQueue()
    heartbeat = worker_pb2.Heartbeat()

    def send(**kind):
        outbox.put(worker_pb2.WorkerMessage(**kind))

    def beat():
        while True:
            send(heartbeat=heartbeat)
            time.sleep(0.05)

    if behaviour == "never joins":
        time.sleep(600)
    token = "wrong" if behaviour == "wrong token" else os.environ["SHARDLINE_JOIN_TOKEN"]
    send(hello={"rank": rank, "join_token": token, "rendezvous": f"rank{rank}:1"})
    threading.Thread(target=beat, daemon=True).start()
    channel = grpc.insecure_channel(options.coordinator, [("grpc.max_receive_message_length", -1)])
    for message in worker_pb2_grpc.GangStub(channel).Join(iter(outbox.get, None)):
        match message.WhichOneof("kind"), behaviour:
            case "setup", "bad checkpoint":
                send(failure={"message": "A tensor is missing."})
            case ("setup", "never loads") | ("step", "stuck"):
                pass
            case "setup", _:
                send(load_progress={"loaded_bytes": 1, "total_bytes": 10})
                send(loaded={"capacity_blocks": rank, "device": "cpu", "device_name": message.setup.rendezvous})
            case "allocate", _:
                send(ready={"summary": f"{message.allocate.num_blocks} blocks"})
            case "step", "dies":
                time.sleep(0.1)  # The others complain first.
                os._exit(3)
            case "step", "freezes":
                os.kill(os.getpid(), signal.SIGSTOP)
            case "step", "crashes":
                send(failure={"message": "KeyError: 7", "traceback": "Traceback: line 1"})
            case "step", "loses peer":
                send(failure={"message": "Connection reset.", "traceback": "in gloo", "secondary": True})
            case "step", _:
                heartbeat.finished_step_id = message.step.id
                if rank == 0:
                    send(result={"step_id": message.step.id, "tokens": message.step.rows})


if __name__ == "__main__":
    main()
