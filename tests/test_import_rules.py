"""Which part of the project may import which. docs/architecture.md gives the reasons."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PARTS = ["shardline.coordinator", "shardline.worker", "shardline.kernels"]
GPU_STACK = ["torch", "triton"]


def imports(file: Path) -> dict[str, bool]:
    """Each name that the file imports, and whether it does so on being loaded."""
    tree = ast.parse(file.read_text())
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
    lazy = {node for function in functions for node in ast.walk(function)}
    found = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{file} has a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for name in (prefix + alias.name for alias in node.names):
                found[name] = found.get(name, False) or node not in lazy
    return found


def sources(folder: str) -> list[Path]:
    """The folder's own files, not those reached through links."""
    files = [file for file in (ROOT / folder).rglob("*.py") if file.resolve().is_relative_to(ROOT / folder)]
    assert files
    return files


def within(name: str, packages: list[str]) -> bool:
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


@pytest.mark.parametrize(
    ("folder", "banned"),
    [
        ("coordinator", ["shardline.worker", "shardline.kernels", "shardline.cli", *GPU_STACK]),
        ("shardline/batch", ["shardline.cli"]),
        ("worker", ["shardline.coordinator", "shardline.cli", "shardline.planning", "shardline.bench"]),
        ("worker/loading", ["shardline.worker.layers", "shardline.models"]),
        ("shardline/planning", ["shardline.bench", "shardline.cli"]),
        ("shardline/models", ["shardline.planning", "shardline.bench", "shardline.cli", "shardline.config.defaults"]),
        ("shardline/checkpoint", ["shardline.models", "shardline.planning", "shardline.bench", "shardline.cli"]),
        ("kernels", ["shardline.coordinator", "shardline.worker", "shardline.cli"]),
    ],
)
def test_parts_keep_to_their_side_and_use_package_names(folder, banned):
    banned = [*banned, "coordinator", "worker", "kernels", "tests"]
    assert not [(file, name) for file in sources(folder) for name in imports(file) if within(name, banned)]


def test_only_the_cli_reaches_from_the_shared_modules_into_the_parts_and_lazily():
    assert not [
        (file, name)
        for file in sources("shardline")
        for name, at_load in imports(file).items()
        if within(name, PARTS + GPU_STACK) and (at_load or file.parent.name != "cli")
        if not (file.parent.name == "planning" and within(name, ["shardline.kernels"]))
    ]


def test_kernels_is_not_a_regular_package():
    # It would shadow the `kernels` that transformers imports.
    assert not (ROOT / "kernels" / "__init__.py").exists()


@pytest.mark.parametrize(
    ("statement", "unwanted"),
    [
        ("from shardline import AsyncClient, Client", ["torch", "transformers"]),
        ("import shardline.cli", ["torch", "grpc", "aiohttp", "huggingface_hub"]),
        ("import shardline.planning.report", GPU_STACK),
        # All of this comes before the workers are spawned.
        ("import shardline.coordinator.serve", ["torch", "aiohttp", "huggingface_hub", "pydantic"]),
    ],
)
def test_entry_points_stay_light(statement, unwanted):
    program = f"{statement}; import sys; print(*sys.modules)"
    assert not set(unwanted) & set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
