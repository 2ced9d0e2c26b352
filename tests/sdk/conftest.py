import pytest

from shardline import AsyncClient, Client
from tests.coordinator.front.scripted import serving
from tests.sdk.calls import call


@pytest.fixture
async def server():
    async with serving() as server:
        yield server


@pytest.fixture(params=[Client, AsyncClient])
async def client(request, server):
    client = request.param(server.front.grpc_address)
    yield client
    await call(client.close)
