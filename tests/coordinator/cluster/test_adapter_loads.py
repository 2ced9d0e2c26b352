import asyncio
from unittest.mock import Mock

from shardline.coordinator.cluster.gang import Deadlines, Gang
from shardline.v1.worker_pb2 import Hello, LoadAdapter, WorkerMessage


async def test_a_load_has_one_answer_for_all_ranks_and_a_deadline():
    members, answers = [Mock(hello=Hello()) for _ in range(2)], asyncio.Queue()
    gang = Gang(members, Deadlines(adapter_load=0.01))
    gang.on_adapter_loaded = answers.put_nowait
    for digest, errors in ((b"a", ["", ""]), (b"b", ["", "gone"]), (b"c", [""])):
        gang.send_load(LoadAdapter(source="/nfs/sql", digest=digest))
        for member, error in zip(members, errors, strict=False):
            gang.hear(member, WorkerMessage(adapter_loaded={"digest": digest, "error": error}))
    assert [(await answers.get()).error for _ in range(3)] == ["", "gone", "It has not read /nfs/sql in 0.01 s."]
    gang.hear(members[1], WorkerMessage(adapter_loaded={"digest": b"c"}))
    assert answers.empty()
    gang.close()
