"""What can be checked of the image and the RayJob with no container engine."""

import re
import shlex
import shutil
import subprocess
import sys
import tomllib
import zipfile

import yaml
from packaging.requirements import Requirement

from tests.commands import arguments_of
from tests.deploy.chart import ROOT


def test_the_build_context_is_enough_for_a_whole_wheel(tmp_path):
    context = tmp_path / "context"
    context.mkdir()
    for name in [line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")]:
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, context / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(ROOT / name, context)
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation"], cwd=context, check=True)
    (wheel,) = (context / "dist").iterdir()
    with zipfile.ZipFile(wheel) as archive:
        packed = set(archive.namelist())
    wanted = {
        f"shardline/{path.relative_to(ROOT)}".replace("shardline/shardline/", "shardline/")
        for folder in ("shardline", "coordinator", "worker", "kernels")
        for path in (ROOT / folder).rglob("[!.]*.*")
        if path.suffix != ".pyc"
    }
    assert wanted - packed == set()
    assert {"shardline/kernels/ops.py", "shardline/kernels/runtime/common.cuh"} <= wanted


def test_triton_comes_only_with_a_tested_torch():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needs = {each.name: each.specifier for each in map(Requirement, project["dependencies"])}
    assert "triton" not in needs  # ROCm's has another name and the same files.
    pinned = re.search(r'ARG TORCH="torch==(.+)"', (ROOT / "deploy" / "Dockerfile").read_text())[1]
    assert list(needs["torch"].filter(["2.10.0", "2.11.0", pinned, "2.15.0"])) == ["2.11.0", pinned]


def test_the_ray_job_has_valid_flags_and_a_gpu_for_each_rank():
    job = yaml.safe_load((ROOT / "deploy" / "rayjob.yaml").read_text())["spec"]
    _, name, *args = shlex.split(job["entrypoint"])
    flags = arguments_of(name, *args)
    gpus = sum(
        group["replicas"] * int(group["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"])
        for group in job["rayClusterSpec"]["workerGroupSpecs"]
    )
    assert gpus == flags["tensor_parallel_size"] * flags["data_parallel_size"]
