"""The launcher calls compiled kernels past Triton's public interface, so a new release of Triton could break it."""

import os
import subprocess
import sys
import threading
from unittest.mock import Mock

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from shardline.kernels.dispatch import Dispatcher
from shardline.kernels.platform import Platform
from shardline.kernels.runtime.launcher import Launcher


def store(out, at, VALUE: tl.constexpr):
    tl.store(out + at, VALUE)


def launch_on_a_mock_driver():
    launches, stub_threads = [], []

    def make_stub(source, metadata):
        stub_threads.append(threading.current_thread())
        return lambda *args: launches.append(args[:6] + args[9:])  # Without the profiler's hooks.

    driver = Mock(launcher_cls=make_stub, get_current_device=lambda: 0, get_current_stream=lambda device: 7)
    driver.get_current_target.return_value = GPUTarget("cuda", 90, 32)
    driver.utils.load_binary = lambda *args: (1, object(), 32, 0, 1024)
    driver.utils.get_device_properties.return_value = {"max_shared_mem": 1024}
    triton.runtime.driver.set_active(driver)
    kernel, out = triton.jit(store), torch.zeros(9)
    launcher = Launcher(Dispatcher(Platform("nvidia", "H100", 90)), out.device)
    # Each is a variant of its own: by alignment, by an integer's value, by a constant and by an option.
    cases = [(out, 5, 1, 4), (out[1:], 5, 1, 4), (out, 1, 1, 4), (out, 5, 2, 4), (out, 5, 1, 2)]

    def launch_all():
        for target, at, value, warps in cases:
            launcher.launch(kernel, (3, 2), target, at, VALUE=value, num_warps=warps)

    with launcher.compiling(2):
        launch_all()
        launch_all()
    assert not launches and len(stub_threads) == len(cases) and threading.main_thread() not in stub_threads
    launch_all()
    by_triton, kernel.run = launches.copy(), None
    assert len({function for _, _, _, _, function, *_ in by_triton}) == len(cases)
    launch_all()
    assert launches == 2 * by_triton


def test_later_launches_skip_triton_and_pass_what_it_did():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]


if __name__ == "__main__":
    launch_on_a_mock_driver()
