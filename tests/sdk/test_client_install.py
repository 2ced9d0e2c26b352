"""The files that client/pyproject.toml installs, in an environment that has only its dependencies."""

import asyncio
import shutil
import subprocess
import sysconfig
import tomllib
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CLIENT, SERVER = (tomllib.loads((folder / "pyproject.toml").read_text()) for folder in (ROOT / "client", ROOT))
FILES = CLIENT["tool"]["hatch"]["build"]["targets"]["wheel"]["force-include"]


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    venv.create(prefix := tmp_path_factory.mktemp("client"), symlinks=True)
    site = next(prefix.glob("lib/*/site-packages"))
    for source, target in FILES.items():
        (site / target).parent.mkdir(parents=True, exist_ok=True)
        (shutil.copytree if (path := ROOT / "client" / source).is_dir() else shutil.copy)(path, site / target)
    for name in ("grpc", "google", "typing_extensions.py"):
        (site / name).symlink_to(Path(sysconfig.get_path("platlib"), name))
    (site / "shardline" / "__pycache__").mkdir(parents=True)  # As an uninstalled server can leave.
    return lambda *args: subprocess.run([prefix / "bin" / "python", "-I", *args], capture_output=True, text=True)


async def test_the_sdk_and_chat_call_a_server(python, server):
    address = server.front.grpc_address
    program = f"from shardline import *; print(Client('{address}').generate('Hello').text)"
    chat = ["-m", "shardline", "chat", "-q", "Hello"]
    for args in (["-c", program], [*chat, address], [*chat, "--url", server.front.http_url]):
        done = await asyncio.to_thread(python, *args)
        assert (done.stdout, done.returncode) == ("Hi there\n", 0), done.stderr


def test_a_server_command_says_what_to_install(python):
    done = python("-m", "shardline", "serve", "org/model")
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and "only the client is installed" in line and "pip install ." in line


def test_it_shares_its_version_and_bounds_with_the_server_but_no_file():
    client, server = CLIENT["project"], SERVER["project"]
    assert client["version"] == server["version"] and {*client["dependencies"]} < {*server["dependencies"]}
    assert "scripts" not in client and all(target.startswith("shardline_client") for target in FILES.values())
