import sysconfig

import pytest
import triton

from shardline.errors import ConfigError
from shardline.kernels.selection import Platform
from shardline.worker.device import check_triton_toolchain, choose_dtype


def test_auto_dtype_suits_the_device():
    platforms = [Platform("cpu"), Platform("nvidia", "T4", 75), Platform("nvidia", "A100", 80)]
    assert [choose_dtype("auto", "bfloat16", platform) for platform in platforms] == ["float32", "float16", "bfloat16"]


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(ConfigError, match="Install gcc"):
        check_triton_toolchain()


def test_missing_headers_are_named(monkeypatch, tmp_path):
    monkeypatch.setenv("CC", "gcc")
    monkeypatch.setitem(sysconfig.get_config_vars(), "INCLUDEPY", str(tmp_path))
    with pytest.raises(ConfigError, match="python3-dev"):
        check_triton_toolchain()


def test_an_unwritable_cache_is_named(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CC", "gcc")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert triton.knobs.cache.dir.startswith(str(tmp_path))
    with pytest.raises(ConfigError, match="Set TRITON_CACHE_DIR"):
        check_triton_toolchain()
