import os

import numpy as np
import pytest
from safetensors.numpy import save_file

from shardline.checkpoint.fingerprint import batch_record_digest, config_digest, files_stamp, weights_digest
from shardline.errors import ConfigError
from shardline.models.families import parse_model_spec
from shardline.v1.worker_pb2 import Prepared
from shardline.worker.process.joining import Candidate
from tests.checkpoints import save_random_checkpoint
from tests.serving import launch, with_fault

TENSORS = {
    f"layers.{layer}.{name}": np.zeros(shape, np.float16)
    for layer in range(8)
    for name, shape in (("norm", 576), ("matrix", (576, 576)))
}


def save(folder, tensors=TENSORS):
    save_file(tensors, folder / "model.safetensors")
    return folder


def test_a_change_to_any_tensor_changes_the_digest(tmp_path):
    digests = {weights_digest(save(tmp_path))}
    for name, tensor in TENSORS.items():
        changed = tensor.copy()
        changed[300 if tensor.ndim == 1 else ...] = 1  # One value of a norm, or all of a matrix.
        digests.add(weights_digest(save(tmp_path, TENSORS | {name: changed})))
    assert len(digests) == 1 + len(TENSORS)


def test_the_digest_does_not_depend_on_how_tensors_are_split_among_files(tmp_path):
    whole = weights_digest(save(tmp_path))
    (tmp_path / "model.safetensors").unlink()
    for name, tensor in TENSORS.items():
        save_file({name: tensor}, tmp_path / f"{name}.safetensors", {"format": "pt"})
    assert weights_digest(tmp_path) == whole


@pytest.mark.parametrize("tower", ["vision_tower", "model.vision_tower"])
def test_a_skipped_vision_tower_is_not_in_the_digest(tmp_path, tower):
    skipped, text_only = parse_model_spec({"model_type": "gemma3"}).skipped, weights_digest(save(tmp_path))
    assert weights_digest(save(tmp_path, TENSORS | {f"{tower}.weight": np.ones(8)}), skipped) == text_only
    assert weights_digest(save(tmp_path, TENSORS | {f"{tower}_2.weight": np.ones(8)}), skipped) != text_only


def test_a_write_between_joining_and_loading_is_noticed(tmp_path):
    (save(tmp_path) / "config.json").write_text("{}")
    os.utime(tmp_path / "model.safetensors", (0, 0))
    prepared = Prepared(config_digest=config_digest(tmp_path), files_stamp=files_stamp(tmp_path))
    candidate = Candidate(tmp_path, None, prepared, None)
    candidate.check_unchanged()
    with (tmp_path / "model.safetensors").open("r+b") as file:
        file.seek(100_001)
        file.write(b"x")
    with pytest.raises(ConfigError, match="was modified"):
        candidate.check_unchanged()


def test_a_worker_does_not_serve_weights_that_were_written_while_it_loaded(tmp_path):
    checkpoint = save_random_checkpoint(tmp_path, "llama")
    with launch(checkpoint, "--skip-tokenizer-init", env=with_fault("modified_while_loading")) as server:
        assert server.wait_exit() == 1
        assert "was modified while the worker was starting" in server.log


def test_the_digest_in_stored_batch_records_is_that_of_the_first_release(tmp_path):
    (tmp_path / "model.safetensors").write_bytes(bytes(range(251)) * 10_000)
    assert batch_record_digest(tmp_path) == "681823958ded2794c9883fd19ef6e69770556c44628f5e7bf6119ab24a0d9af3"
