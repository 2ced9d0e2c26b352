import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from shardline.checkpoint.headers import INDEX_FILE, SINGLE_FILE, StoredTensor, read_headers
from shardline.errors import ConfigError


def save(path, name="weight"):
    save_file({name: np.zeros((2, 3), np.float16)}, path)


def test_the_index_decides_which_files_count(tmp_path):
    for name in ("a", "b", "stale"):
        save(tmp_path / f"{name}.safetensors", name)
    (tmp_path / INDEX_FILE).write_text(json.dumps({"weight_map": {n: f"{n}.safetensors" for n in "ab"}}))
    size = (tmp_path / "a.safetensors").stat().st_size
    assert read_headers(tmp_path) == {
        n: StoredTensor(tmp_path / f"{n}.safetensors", (2, 3), "F16", range(size - 12, size)) for n in "ab"
    }
    (tmp_path / "b.safetensors").unlink()
    with pytest.raises(ConfigError, match=r"b\.safetensors is missing"):
        read_headers(tmp_path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[:-1], "truncated"),
        (lambda content: b"", "truncated"),
        (lambda content: b"version https://git-lfs.example/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, damage, message):
    file = tmp_path / SINGLE_FILE
    save(file)
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(ConfigError, match=f"{SINGLE_FILE}.*{message}"):
        read_headers(tmp_path)


def test_a_tensor_in_two_files_is_refused(tmp_path):
    save(tmp_path / "a.safetensors")
    save(tmp_path / "b.safetensors")
    with pytest.raises(ConfigError, match="weight is in both"):
        read_headers(tmp_path)


def test_an_index_that_lists_nothing_is_refused(tmp_path):
    (tmp_path / INDEX_FILE).write_text('{"weight_map": {}}')
    with pytest.raises(ConfigError, match="no valid 'weight_map'"):
        read_headers(tmp_path)


@pytest.mark.parametrize("adapter", ["adapter_model.safetensors", "adapter_model.bin"])
def test_an_adapter_beside_base_weights_is_refused(tmp_path, adapter):
    save(tmp_path / SINGLE_FILE)
    (tmp_path / "adapter_config.json").write_text("{}")
    assert list(read_headers(tmp_path)) == ["weight"]
    save(tmp_path / adapter, "lora_A")
    with pytest.raises(ConfigError, match=r"adapter.*merge_and_unload"):
        read_headers(tmp_path)


def test_pickled_weights_are_refused(tmp_path):
    (tmp_path / "pytorch_model.bin").touch()
    with pytest.raises(ConfigError, match="never loaded"):
        read_headers(tmp_path)
