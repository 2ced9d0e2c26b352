"""Programs from outside PyPI that tests run, such as prometheus, helm, kubectl, kube-apiserver and etcd."""

import shutil
from pathlib import Path

import pytest

_INSTALLED = Path(__file__).parent.parent / ".programs" / "bin"
_ELSEWHERE = {
    "promtool": "apt-get install prometheus",  # conda-forge's build of Prometheus lacks it.
    "gcp-storage-emulator": "pip install gcp-storage-emulator",
}


def program(name: str) -> Path:
    """The program's path. Skips the test if it is neither in .programs nor on PATH."""
    found = shutil.which(name, path=_INSTALLED) or shutil.which(name)
    if found is None:
        pytest.skip(f"needs {name}: run {_ELSEWHERE.get(name, 'scripts/install_programs')}")
    return Path(found)
