"""Sizing the KV pool on a GPU, with a stand-in for torch's allocator."""

from unittest.mock import Mock

import torch

from shardline.planning.memory import GRAPH_BYTES
from shardline.worker.step.memory import GIB, Memory


def test_each_warm_ups_scratch_is_reserved_once(monkeypatch):
    cached = []
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: 10 * GIB + max(cached, default=0))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (69 * GIB, 80 * GIB))
    monkeypatch.setattr(torch.cuda, "empty_cache", cached.clear)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    memory = Mock(_device=torch.device("cuda"), allowance=70 * GIB, _free_at_start=80 * GIB, _sharers=1)
    warm_ups = [lambda: cached.append(4 * GIB), lambda: cached.append(GIB)]
    assert Memory.pool_bytes(memory, warm_ups, 10 * GIB, GIB) == (70 - 11 - 4 - 1) * GIB - GRAPH_BYTES
