"""An installed copy serves from outside the checkout. It borrows this environment's dependencies."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from shardline import Client
from tests.checkpoints import SMOLLM2
from tests.serving import serve

ROOT = Path(__file__).parents[2]


def run(*command, cwd: Path) -> str:
    return subprocess.check_output([str(part) for part in command], cwd=cwd, text=True)


def snapshot(target: Path) -> Path:
    """A git repository of the working tree, so that the build sees uncommitted work and no stale output."""
    for name in run("git", "ls-files", "-z", "-co", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file() or (ROOT / name).is_symlink():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, target / name, follow_symlinks=False)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for arguments in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Snapshot"]):
        run("git", *arguments, cwd=target)
    return target


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.full)])
def test_an_install_serves_the_model(tmp_path, source):
    repository = snapshot(tmp_path / "repository")
    requirement = f"git+{repository.as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", repository, cwd=tmp_path)
        (requirement,) = tmp_path.glob("dist/*.whl")

    prefix = tmp_path / "environment"
    venv.create(prefix, symlinks=True)
    python = prefix / "bin" / "python"
    # A plain path entry: the .pth files there, which lead to the checkout, are not run.
    (next(prefix.glob("lib/*/site-packages")) / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    flags = ["--no-deps", "--no-build-isolation", "--no-index", "--ignore-installed"]
    run(python, "-m", "pip", "install", *flags, requirement, cwd=tmp_path)
    shutil.rmtree(repository)
    location = run(python, "-c", "import shardline.worker as worker; print(worker.__file__)", cwd=tmp_path)
    assert Path(location).is_relative_to(prefix)

    with (
        serve(SMOLLM2, command=[str(prefix / "bin" / "shardline")], cwd=tmp_path) as server,
        Client(server.grpc_address) as client,
    ):
        reply = client.chat([{"role": "user", "content": "What is the capital of France?"}], temperature=0)
    assert "Paris" in reply.text
