from contextlib import closing

import pytest

from tests.checkpoints import save_random_checkpoint
from tests.cluster.processes import Processes


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return save_random_checkpoint(tmp_path_factory.mktemp("model"), "llama", max_position_embeddings=2048)


@pytest.fixture
def processes(tmp_path):
    with closing(Processes(tmp_path)) as started:
        yield started
