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


@pytest.fixture
async def client(server):
    async with server.openai_client() as client:
        yield client
