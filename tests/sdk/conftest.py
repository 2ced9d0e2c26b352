import pytest

from tests.coordinator.front.scripted import serving


@pytest.fixture
async def server():
    async with serving() as server:
        yield server
