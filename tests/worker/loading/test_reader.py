"""Reading slices of memory-mapped weight files."""

import json

import psutil
import torch

from shardline.checkpoint.headers import read_headers
from shardline.worker.loading.reader import Reader


def test_a_file_larger_than_the_hosts_memory_is_read_without_reserving_any(tmp_path):
    rows = (psutil.virtual_memory().total + psutil.swap_memory().total) // 2 + 2**28
    header = json.dumps({"large": {"dtype": "U8", "shape": [rows, 2], "data_offsets": [0, 2 * rows]}}).encode()
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.seek(2 * rows - 2, 1)  # The hole takes no disk.
        file.write(bytes([7, 9]))
    before = psutil.Process().memory_info().data
    reader = Reader(read_headers(tmp_path))
    assert psutil.Process().memory_info().data - before < 2**28
    last = reader.slice("large", range(rows - 2, rows)).tensor()
    del reader  # The slice keeps the file mapped.
    assert torch.equal(last, torch.tensor([[0, 0], [7, 9]], dtype=torch.uint8))
