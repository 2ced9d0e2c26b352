import pytest
import torch


@pytest.fixture(autouse=True)
def one_thread_a_rank():
    """On tensors this small, a pool of threads for each rank only fights for the cores."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
