"""A job's results come from one checkpoint and one set of defaults, however many runs it takes."""

import asyncio
import json
import logging
import shutil
from pathlib import Path

import pytest

from shardline.batch import job
from shardline.batch.identity import job_identity
from shardline.batch.options import Options
from shardline.batch.output import part_path, save_part
from shardline.batch.rows import result_line
from shardline.batch.sender import Sender
from shardline.checkpoint.hub import locate
from shardline.config.settings import Settings
from shardline.contracts.system_fingerprint import setup_digest
from shardline.errors import ConfigError, UnavailableError
from tests.batch.fake_server import MODEL, fake_server
from tests.batch.running import results

STORED = Path(__file__).parent.parent / "stored" / "batch"  # The first release wrote these, and was killed.


@pytest.fixture
def server():
    with fake_server() as server:
        yield server


@pytest.fixture
def run(server, tmp_path, monkeypatch, caplog):
    """Runs the job on a copy of the stored files, with a plain loop in Ray's place. Returns the log."""
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    monkeypatch.setattr(logging.getLogger("shardline"), "propagate", True)
    caplog.set_level(logging.INFO, "shardline")

    def run(name, most_parts=3):
        async def answer(options, source, survey, output, part_rows, progress):
            rows = list(source.rows())
            async with Sender(options.server()) as sender:
                served = await sender.models()
                for number in range(3):
                    if number == most_parts:
                        raise UnavailableError("Stopped.")
                    if not part_path(output.folder, number).exists():
                        part = rows[number * part_rows :][:part_rows]
                        lines = [result_line(row, await sender.send(row.work, served)) for row in part]
                        save_part(output.folder, number, b"".join(lines))

        monkeypatch.setattr(job, "_answer", lambda *args: asyncio.run(answer(*args)))
        caplog.clear()
        job.run_job(Options(Settings(MODEL), endpoint=server.url), tmp_path / "in.csv", tmp_path / name)
        return caplog.text

    return run


def test_a_new_job_gets_whole_answers_and_counts_those_cut_short(run, server):
    assert "1 answers were cut short" in run("new.jsonl")
    assert {body["max_tokens"] for body in server.asked} == {99}
    assert server.asked[9]["bad_words"] == ["no"]


@pytest.mark.parametrize("now", ["fp_2", None])
def test_an_endpoint_whose_checkpoint_changed_is_refused(run, server, tmp_path, now):
    with pytest.raises(UnavailableError):
        run("new.jsonl", most_parts=1)
    server.fingerprint = now
    with pytest.raises(ConfigError, match=r'another checkpoint .*"fp_1" then'):
        run("new.jsonl")
    server.fingerprint = "fp_1"
    assert "system_fingerprint" not in run("new.jsonl")
    assert len(server.asked) == len(results(tmp_path / "new.jsonl")) == 20


def test_a_checkpoint_that_changes_during_a_run_ends_it(run, server, tmp_path):
    async def restart(text):
        server.fingerprint = "fp_2" if text == "10" else server.fingerprint

    server.before = restart
    with pytest.raises(ConfigError, match="now answers with another checkpoint"):
        run("new")
    assert [row["response"]["body"]["system_fingerprint"] for row in results(tmp_path / "new")] == ["fp_1"] * 8


def test_a_job_of_the_first_release_resumes_whole_with_its_own_defaults(run, server, tmp_path):
    saved = results(tmp_path / "out.jsonl.state")
    log = run("out.jsonl")
    assert server.asked == [{"model": MODEL, "prompt": str(n)} for n in range(8, 16)]
    rows = results(tmp_path / "out.jsonl")
    assert [row["custom_id"] for row in rows] == [f"id{n}" for n in range(20)]
    assert rows[:8] + rows[16:] == saved
    assert "keeps that release's defaults" in log and "changed checkpoint cannot be noticed" in log
    assert "1 answers were cut short" in log


def test_an_old_job_keeps_its_defaults_and_its_server_over_further_runs(run, server):
    with pytest.raises(UnavailableError):
        run("out.jsonl", most_parts=1)
    server.fingerprint = "fp_2"
    with pytest.raises(ConfigError, match="another checkpoint"):
        run("out.jsonl")
    server.fingerprint = "fp_1"
    assert "keeps that release's defaults" in run("out.jsonl")
    assert not any("max_tokens" in body for body in server.asked)


def test_an_old_job_whose_rows_were_numbered_otherwise_is_refused(run, server, tmp_path):
    part = part_path(tmp_path / "out.jsonl.state", 2)
    part.write_text(part.read_text().partition("\n")[2])
    with pytest.raises(ConfigError, match="other rows in part 2"):
        run("out.jsonl")
    assert not server.asked


def checkpoint(folder):
    folder.mkdir()
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": 64, **sizes}
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 64}))
    (folder / "model.safetensors").write_bytes(bytes(range(256)) * 100)
    (folder / "tokenizer.json").write_text("{}")
    return str(folder)


OWN_SERVER = {"dtype": "float32", "max_model_len": 32, "served_model_name": ["m"], "chat_template": "{{ 1 }}"}


def test_a_job_with_its_own_server_is_known_as_the_first_release_knew_it(tmp_path):
    identity = job_identity(Options(Settings(checkpoint(tmp_path / "model"), **OWN_SERVER), max_tokens=5), "1")
    assert identity == json.loads((STORED / "own_server_job.json").read_text())


def test_a_servers_fingerprint_covers_its_files_and_settings_but_not_its_hardware(tmp_path):
    def digest(**settings):
        return setup_digest(Settings(folder, **settings), locate(folder, None))

    folder = checkpoint(tmp_path / "model")
    seen = [digest(), digest(dtype="float16"), digest(hf_overrides={"rope_theta": 5})]
    folder = checkpoint(tmp_path / "moved")
    assert digest(tensor_parallel_size=2, served_model_name=["other"]) == seen[0]
    for name in ("tokenizer.model", "added_tokens.json", "chat_template.jinja", "generation_config.json"):
        (tmp_path / "moved" / name).write_text("{}")
        seen.append(digest())
    assert len(set(seen)) == len(seen)
