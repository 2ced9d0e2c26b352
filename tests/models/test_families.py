"""What holds for all families."""

import ast
from dataclasses import replace
from pathlib import Path

from shardline.config.syntax_names import TOOL_PARSERS
from shardline.models import families
from shardline.models.families import all_families
from shardline.models.spec import Family, Names
from tests.checkpoints import TINY_LATENTS, edit_config, edit_tensors, save_random_checkpoint
from tests.models.test_costs import assert_as_the_worker
from tests.worker.threaded_gang import ThreadedGang, expected_logprobs

ROOT = Path(__file__).parents[2]
FAMILY_FILES = {file for file in (ROOT / "shardline/models/families").glob("*.py") if file.stem != "__init__"}
BY_TYPE = {family.model_types[0]: family for family in all_families()}


def serve_only(monkeypatch, family: Family):
    monkeypatch.setattr(families, "all_families", lambda: [family])


def asks_for_the_family(node: ast.AST, names_are_parsers: bool) -> bool:
    if isinstance(node, ast.ImportFrom):
        imported = {f"{node.module}.{alias.name}." for alias in node.names}
        return any(f".families.{file.stem}." in name for file in FAMILY_FILES for name in imported)
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        names = {name for family in all_families() for name in (family.architecture, *family.model_types)}
        return node.value in names and not names_are_parsers
    # It may be shown or passed on, but not compared, indexed by or taken apart.
    branches = isinstance(node, ast.Compare | ast.Subscript | ast.Attribute | ast.Match)
    return branches and any(getattr(child, "attr", None) == "architecture" for child in ast.iter_child_nodes(node))


def test_nothing_outside_a_familys_file_asks_which_family_it_has():
    files = {
        file.resolve()
        for part in ("shardline", "coordinator", "worker", "kernels")
        for file in (ROOT / part).rglob("*.py")
    }
    found = [
        f"{file}:{node.lineno}"
        for file in files
        if file.parent != ROOT / "shardline/models/families"
        for node in ast.walk(ast.parse(file.read_text()))
        if asks_for_the_family(node, file.stem in ("syntaxes", "syntax_names"))  # vLLM names parsers after models.
    ]
    assert not found


def test_families_are_distinct_and_name_real_tool_syntaxes():
    assert len(BY_TYPE) == len({family.architecture for family in all_families()}) == len(all_families())
    assert {family.tool_syntax for family in all_families()} <= {None, *TOOL_PARSERS.values()}
    assert [BY_TYPE[name].tool_syntax for name in ("gpt_oss", "gemma4", "gemma3")] == ["harmony", "gemma4", None]


def test_a_family_names_the_tensors(tmp_path, monkeypatch):
    expected = expected_logprobs(save_random_checkpoint(tmp_path, "llama"))
    edit_tensors(tmp_path, lambda found: found.update({f"text.{name}": found.pop(name) for name in list(found)}))
    serve_only(monkeypatch, BY_TYPE["llama"]._replace(names=Names(*(f"text.{name}" for name in Names()))))
    assert (ThreadedGang(tmp_path, 2).logprobs() - expected).abs().max() < 1e-4


def test_layers_may_differ_in_kind_and_rope(tmp_path, monkeypatch):
    def layer(config, index):
        spec = BY_TYPE["deepseek_v32" if index % 2 else "llama"].layer(config, index)
        return spec._replace(mixer=replace(spec.mixer, rope=replace(spec.mixer.rope, theta=100.0 * (1 + index))))

    edit_config(save_random_checkpoint(tmp_path, "llama"), **TINY_LATENTS["deepseek_v32"] | {"num_hidden_layers": 4})
    serve_only(monkeypatch, BY_TYPE["llama"]._replace(layer=layer))
    gang = ThreadedGang(tmp_path, 2, dummy=True)
    assert len({mixer._rope.cos_sin[1].sum().item() for mixer in gang.models[0].attentions}) == 4
    assert (gang.logprobs() - gang.logprobs(chunk=7)).abs().max() < 1e-4
    assert_as_the_worker(families.load_model_spec(tmp_path, {}), tensor_parallel_size=2)
