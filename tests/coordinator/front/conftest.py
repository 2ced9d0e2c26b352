import pytest

from tests.coordinator.front.scripted import serving


@pytest.fixture
async def server():
    async with serving(served_model_name=["smol", "org/alias"]) as server:
        yield server


@pytest.fixture
async def http(server):
    async with server.session() as session:
        yield session
