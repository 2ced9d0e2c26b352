"""Which part of the project may import which. docs/architecture.md gives the reasons."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
GPU_STACK = ["torch", "triton"]

# The layers, lowest first. A module belongs to the longest name that covers it, and imports only from there or from
# lower lines. Names on one line know nothing of each other. A new folder or top-level module needs its place here.
LAYERS = [
    "errors v1",
    "system",
    "config checkpoint status",
    "contracts models doctor.findings",
    "sdk system.supervisor system.child",  # The last two speak a contract with the processes that they start.
    "batch doctor",
    "kernels.platform kernels.w4_packing",
    "kernels.formats kernels.lora_layouts",
    "kernels.dispatch kernels.layouts",
    "kernels.runtime",
    "kernels.elementwise kernels.sampling kernels.all_reduce",
    "kernels.quant kernels.rows kernels.qk_norm kernels.offload",
    "kernels.attention kernels.matmul kernels.drafts kernels.encoder kernels.gdn",
    "kernels.mla kernels.moe kernels.vision",
    "kernels.lora",
    "kernels.ops kernels.tuning",
    "worker.cuda_driver worker.device worker.failures worker.pinning planning",
    "worker.collectives worker.loading bench",
    "worker.layers",
    "worker.assembly worker.step",
    "worker.lora worker.speculation",
    "worker.step.runner",  # It joins the parts of a step and the drafters.
    "worker.step.warmup worker.step.pipeline",
    "worker.process worker.tools",
    "worker.__main__",
    "coordinator.engine.interface coordinator.engine.quota",  # The types that the scheduler and the fronts share.
    "coordinator.scheduling",
    "coordinator.engine",
    "coordinator.adapters",
    "coordinator.cluster coordinator.front",
    "coordinator.preflight coordinator.fronts coordinator.kv_events",
    "coordinator.front.listeners",
    "coordinator.start_up coordinator.front.__main__",
    "coordinator.serve",
    "cli",
    "__main__",
]
LEVELS = {name: level for level, line in enumerate(LAYERS) for name in line.split()}
# Who may import from each part, besides itself. The CLI does so only inside functions.
USERS = {"coordinator": ["cli"], "worker": ["cli"], "kernels": ["worker", "planning"]}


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


def layer_of(module: str) -> str | None:
    return max((name for name in LEVELS if f"{module}.".startswith(f"{name}.")), key=len, default=None)


@pytest.fixture(scope="module")
def modules() -> dict[str, dict[str, bool]]:
    """The imports of each module, by its name within the package. Links are not followed."""
    files = {file: file.relative_to(ROOT / "shardline") for file in (ROOT / "shardline").rglob("*.py")}
    files |= {file: file.relative_to(ROOT) for part in USERS for file in (ROOT / part).rglob("*.py")}
    return {".".join(name.with_suffix("").parts): imports(file) for file, name in files.items()}


def test_every_module_has_a_layer_and_every_layer_a_module(modules):
    roots = {"__init__", "coordinator.__init__", "worker.__init__"}
    assert {module for module in modules if not layer_of(module)} <= roots
    assert LEVELS.keys() <= set(map(layer_of, modules))


def test_no_import_points_upwards_or_sideways(modules):
    assert not [
        (module, name)
        for module, names in modules.items()
        for name in names
        if name.startswith("shardline.") and (ours := layer_of(module))
        if (theirs := layer_of(name.removeprefix("shardline."))) not in (None, ours) and LEVELS[theirs] >= LEVELS[ours]
    ]


def test_the_parts_keep_to_their_side_and_go_by_their_package_names(modules):
    for module, names in modules.items():
        side = module.partition(".")[0]
        for name, at_load in names.items():
            top, part, *_ = f"{name}.".split(".")
            assert top not in (*USERS, "tests") and (top not in GPU_STACK or side in ("worker", "kernels")), (
                module,
                name,
            )
            if top == "shardline" and part in USERS and part != side:
                assert side in USERS[part] and not (side == "cli" and at_load), (module, name)
            if module != "worker.process.offloading":  # It must choose before anything can be measured.
                assert (side, top, part) != ("worker", "shardline", "planning"), "The planner predicts the worker."
            assert not (module.startswith("worker.loading.") and part == "models"), (module, name)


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
