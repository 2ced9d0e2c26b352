"""A machine with four GPUs, for this process and its children. fake_nvml.c describes it."""

import ctypes
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import pynvml


@cache
def _built() -> tempfile.TemporaryDirectory:
    folder, source = tempfile.TemporaryDirectory(), Path(__file__).with_suffix(".c")
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", f"{folder.name}/libnvidia-ml.so.1", source], check=True)
    return folder


def install_fake_nvml(monkeypatch, fault: str = "") -> None:
    monkeypatch.setattr(pynvml, "nvmlLib", ctypes.CDLL(f"{_built().name}/libnvidia-ml.so.1"))
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    monkeypatch.setenv("LD_LIBRARY_PATH", _built().name, prepend=":")
    monkeypatch.setenv("FAKE_NVML", fault)
    for name in ("CUDA_VISIBLE_DEVICES", "SHARDLINE_SHARE_GPUS"):
        monkeypatch.delenv(name, raising=False)
