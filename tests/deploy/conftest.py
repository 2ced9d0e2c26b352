import pytest

from tests.checkpoints import save_random_checkpoint
from tests.deploy.control_plane import control_plane


@pytest.fixture(scope="package")
def kubernetes(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("kubernetes")) as plane:
        yield plane


@pytest.fixture(scope="package")
def models(tmp_path_factory):
    """A folder that holds the checkpoint `tiny`."""
    folder = tmp_path_factory.mktemp("models")
    save_random_checkpoint(folder / "tiny", "llama", tokenizer=True)
    return folder
