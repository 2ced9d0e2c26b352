import json
import os
import shutil

import pytest

from shardline.batch.inputs import Input
from shardline.batch.output import Output, save_part, saved_parts
from shardline.errors import ConfigError

JOB = {"model": "m", "input": "sha256:1"}


def run(path, parts, job=JOB, total=None):
    """One run, which saves these parts and finishes if it is told the total."""
    output = Output(path)
    with output.claim():
        output.begin(job, 8)
        found = saved_parts(output.folder)
        for number in parts:
            save_part(output.folder, number, f"{number}\n".encode())
        if total:
            output.finish(total)
    return found


def tree(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_one_file_appears_only_when_whole_and_in_order(tmp_path):
    out = tmp_path / "new" / "out.jsonl"
    assert run(out, [10, 2]) == set()
    assert not out.exists()
    assert run(out, [9, 8, 7, 6, 5, 4, 3, 1, 0], total=11) == {2, 10}
    assert out.read_text().split() == [str(number) for number in range(11)]
    assert run(out, [], total=11) == set()
    assert len(out.read_text().split()) == 11


def test_a_folder_is_marked_when_whole(tmp_path):
    run(tmp_path, [1])
    assert not (tmp_path / "_SUCCESS").exists()
    run(tmp_path, [0], total=2)
    visible = sorted(name for name in os.listdir(tmp_path) if not name.startswith("."))
    assert visible == ["_SUCCESS", "part-00000000.jsonl", "part-00000001.jsonl"]


@pytest.mark.parametrize("name", ["out.jsonl", "out"])
def test_a_crash_at_any_write_loses_no_saved_part(tmp_path, monkeypatch, name):
    class Crash(BaseException):
        pass

    for survived in range(100):
        out, writes, sync = tmp_path / str(survived) / name, iter(range(survived)), os.fsync

        def fsync(descriptor, writes=writes, sync=sync):
            if next(writes, None) is None:
                raise Crash
            sync(descriptor)

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", fsync)
            patch.setattr(Output, "_tidy", lambda *_: None)  # A killed process tidies nothing.
            try:
                run(out, [0, 1], total=2)
                break
            except Crash:
                pass
        saved = {0, 1} if out.is_file() else saved_parts(Output(out).folder)
        run(out, {0, 1} - saved, total=2)
        files = [out] if out.is_file() else sorted(out.glob("*.jsonl"))
        assert "".join(file.read_text() for file in files) == "0\n1\n"
        assert not list(out.parent.rglob("*unfinished*"))
    assert 6 < survived < 99


@pytest.mark.parametrize("total", [None, 1])
@pytest.mark.parametrize(
    ("job", "message"),
    [
        (JOB | {"model": "n"}, r'another model \("m" then, "n" now\)'),
        (JOB | {"input": "sha256:2"}, r"another input\. "),
        (JOB | {"--dtype": "float16"}, r'another --dtype \(not set then, "float16" now\)'),
    ],
)
def test_another_job_may_not_resume(tmp_path, job, message, total):
    run(tmp_path / "out.jsonl", [0], total=total)
    before = tree(tmp_path)
    with pytest.raises(ConfigError, match=message):
        run(tmp_path / "out.jsonl", [], job)
    assert tree(tmp_path) == before


def test_a_run_that_saved_nothing_leaves_nothing(tmp_path):
    run(tmp_path / "out.jsonl", [])
    assert not os.listdir(tmp_path)


def test_deleting_the_output_starts_over(tmp_path):
    run(tmp_path / "out.jsonl", [0], total=1)
    (tmp_path / "out.jsonl").unlink()
    assert run(tmp_path / "out.jsonl", [0, 1], {"model": "n"}, total=2) == set()


def test_files_of_the_user_are_never_overwritten(tmp_path):
    run(tmp_path / "edited.jsonl", [0], total=1)
    run(tmp_path / "since.jsonl", [0])
    (tmp_path / "folder.jsonl").mkdir()
    for name in ("mine.jsonl", "mine.csv", "edited.jsonl", "since.jsonl"):
        (tmp_path / name).write_text("mine")
    before = tree(tmp_path)
    for name in ("mine.jsonl", "mine.csv", "edited.jsonl", "since.jsonl", "folder.jsonl", "", "mine.csv/out"):
        with pytest.raises(ConfigError):
            run(tmp_path / name, [0], total=1)
    assert tree(tmp_path) == before


def test_a_file_that_appears_during_the_run_is_kept_and_so_are_the_parts(tmp_path):
    output = Output(tmp_path / "out.jsonl")
    with output.claim():
        output.begin(JOB, 8)
        save_part(output.folder, 0, b"0\n")
        output.path.write_text("mine")
        with pytest.raises(ConfigError, match="Move it"):
            output.finish(1)
    assert (output.path.read_text(), saved_parts(output.folder)) == ("mine", {0})


def test_two_runs_are_kept_apart(tmp_path):
    with Output(tmp_path / "out").claim():
        for _ in range(2):  # The first refusal must not tidy the lock away.
            with pytest.raises(ConfigError, match="Another run is writing"):
                run(tmp_path / "out", [0])


@pytest.mark.parametrize("manifest", ["{", json.dumps({"version": 3, "job": JOB, "part_rows": 8})])
def test_state_that_is_not_understood_is_left_alone(tmp_path, manifest):
    run(tmp_path, [0])
    (tmp_path / ".shardline-batch").write_text(manifest)
    before = tree(tmp_path)
    with pytest.raises(ConfigError, match="damaged, or is from a later"):
        run(tmp_path, [1])
    assert tree(tmp_path) == before


def test_state_of_version_1_resumes_with_its_own_part_size(tmp_path):
    (tmp_path / ".shardline-batch").write_text(json.dumps({"version": 1, "job": JOB, "part_rows": 77}))
    (tmp_path / "part-00000003.jsonl").write_text("3\n")
    output = Output(tmp_path)
    with output.claim():
        assert (output.begin(JOB, 8), saved_parts(tmp_path)) == (77, {3})


def test_outputs_inside_the_input_folder_are_not_input(tmp_path):
    (tmp_path / "in.jsonl").write_text('{"prompt": "Hi"}\n')
    run(tmp_path / "whole.jsonl", [0], total=1)
    run(tmp_path / "begun.jsonl", [0])
    run(tmp_path / "parts", [0])
    assert [row.file for row in Input(tmp_path, {"model": "m"}).rows()] == ["in.jsonl"]
    shutil.rmtree(tmp_path / "whole.jsonl.state")
    assert [row.file for row in Input(tmp_path, {"model": "m"}).rows()] == ["in.jsonl", "whole.jsonl"]
