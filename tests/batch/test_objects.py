"""Jobs on s3:// against MinIO, and on gs:// against an emulator. Both are on loopback, with made-up credentials."""

import contextlib
import json
import os
import pickle
import secrets
import shlex
import socket
import subprocess

import pyarrow
import pyarrow.parquet
import pytest

from shardline.batch import objects
from shardline.batch.inputs import Input
from shardline.batch.objects import ObjectPath, parse_location
from shardline.batch.options import Options
from shardline.batch.output import Output, part_path, save_part, saved_parts
from shardline.config.settings import Settings
from shardline.errors import ConfigError
from tests.batch.fake_server import MODEL, fake_server
from tests.batch.running import batch, free_port, private_home, wait_until_all_end
from tests.batch.test_command import stall
from tests.batch.test_output import JOB, run
from tests.programs import program
from tests.serving import wait_until

# With these and an endpoint, the AWS library looks nowhere else for credentials or a region.
AWS = {
    "AWS_ACCESS_KEY_ID": "test-user",
    "AWS_SECRET_ACCESS_KEY": "test-password",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_REGION": "us-east-1",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}


@contextlib.contextmanager
def listening(port, command, **options):
    def answers():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **options) as process:
        try:
            wait_until(answers, "the object store's start")
            yield
        finally:
            process.kill()


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    """The form of a URL, with {} for the key."""
    port, folder = free_port(), tmp_path_factory.mktemp("minio")
    environment = {
        "HOME": str(folder),
        "MINIO_ROOT_USER": AWS["AWS_ACCESS_KEY_ID"],
        "MINIO_ROOT_PASSWORD": AWS["AWS_SECRET_ACCESS_KEY"],
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
    }
    (folder / "data" / "jobs").mkdir(parents=True)
    command = [program("minio"), "server", "--address", f"127.0.0.1:{port}", folder / "data"]
    with listening(port, command, env=environment), pytest.MonkeyPatch.context() as patch:
        for name, value in (AWS | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}"}).items():
            patch.setenv(name, value)

        def has_bucket():
            with contextlib.suppress(ConfigError):
                return parse_location("", "s3://jobs?region=us-east-1").exists()

        wait_until(has_bucket, "the bucket")
        yield "s3://jobs/{}?region=us-east-1"


@pytest.fixture(scope="module")
def gs(tmp_path_factory):
    port = free_port()
    flags = ["--host=127.0.0.1", f"--port={port}", "--in-memory", "--default-bucket=jobs"]
    with listening(port, [program("gcp-storage-emulator"), "start", *flags], cwd=tmp_path_factory.mktemp("gs")):
        yield f"gs://anonymous@jobs/{{}}?scheme=http&endpoint_override=127.0.0.1:{port}"


@pytest.fixture(params=["s3", pytest.param("gs", marks=pytest.mark.full)])
def folder(request):
    return parse_location("", request.getfixturevalue(request.param).format(secrets.token_hex(4)))


@pytest.fixture
def quick_lease(monkeypatch):
    monkeypatch.setattr(objects, "_BEAT_SECONDS", 0.01)


def contents(path):
    files = [path] if path.is_file() else [part_path(path, number) for number in sorted(saved_parts(path))]
    return b"".join(file.read_bytes() for file in files)


@pytest.mark.parametrize("text", ["", "s3://", "s3://user:secret@jobs/in", "s3://anonymous@jobs/in", "ftp://jobs/in"])
def test_other_urls_are_refused_and_not_repeated(text):
    with pytest.raises(ConfigError, match=r"^--input must be a path, s3://BUCKET/KEY or gs://BUCKET/KEY, with no"):
        parse_location("--input", text)


@pytest.mark.full
def test_a_submitted_job_gets_the_whole_url(tmp_path):
    from shardline.batch.submit import entrypoint

    url = "gs://anonymous@jobs/a b/50%.csv?scheme=http&endpoint_override=127.0.0.1:1"
    assert str(parse_location("", url)) == "gs://jobs/a b/50%.csv"
    assert f"--input={url}" in shlex.split(entrypoint(Options(Settings(MODEL)), parse_location("", url), tmp_path))


def test_objects_give_the_rows_and_the_digest_that_files_do(folder, tmp_path):
    (tmp_path / "b c").mkdir()
    (tmp_path / "a.csv").write_text("id,prompt\n1,é\n1,again\n", "utf-16")
    (tmp_path / "b c" / "50% #1.jsonl").write_text(f'{{"prompt": "{"long " * 2**18}"}}\n{{\n')
    (tmp_path / "b c.jsonl").write_text('{"prompt": "After the folder"}')
    (tmp_path / "_skipped.jsonl").write_text('{"prompt": "No"}')
    pyarrow.parquet.write_table(pyarrow.table({"prompt": ["x", "y"]}), tmp_path / "d.parquet")
    for file in tmp_path.rglob("*.*"):
        (folder / str(file.relative_to(tmp_path))).write_bytes(file.read_bytes())
    run(folder / "out.jsonl", [0], total=1)
    local, remote = Input(tmp_path, {"model": "m"}), pickle.loads(pickle.dumps(Input(folder, {"model": "m"})))
    assert len(rows := list(local.rows())) == 7 and list(remote.rows()) == rows
    assert remote.survey() == local.survey()
    (folder / "a.csv").write_bytes(b"prompt\nOther\n")
    with pytest.raises(ConfigError, match=r"a\.csv changed while the job ran"):
        remote.check_unchanged("a.csv")


@pytest.mark.full
@pytest.mark.parametrize("name", ["out.jsonl", "out"])
def test_a_crash_before_any_write_loses_no_saved_part(folder, monkeypatch, quick_lease, name):
    class Crash(BaseException):
        pass

    for survived in range(100):
        out, writes, store = folder / str(survived) / name, iter(range(survived)), ObjectPath._store

        def dying(path, action, writes=writes, store=store):
            if action in ("write", "delete") and "heartbeat" not in path.name and next(writes, None) is None:
                raise Crash
            return store(path, action)

        with monkeypatch.context() as patch, contextlib.suppress(Crash):
            patch.setattr(ObjectPath, "_store", dying)
            run(out, [0, 1], total=2)
            break
        saved = {0, 1} if out.is_file() else saved_parts(Output(out).folder)
        run(out, {0, 1} - saved, total=2)
        assert contents(out) == b"0\n1\n"
        assert {path.name for path in Output(out).folder.iterdir() if path.name[0] == "."} == {".shardline-batch"}
    assert 5 < survived < 99


def test_a_large_output_is_uploaded_whole(folder):
    output, parts = Output(folder / "out.jsonl"), [secrets.token_bytes(7 * 2**20) for _ in range(2)]
    with output.claim():
        output.begin(JOB, 8)
        for number, part in enumerate(parts):
            save_part(output.folder, number, part)
        output.finish(2)
    assert contents(output.path) == b"".join(parts)


def test_other_jobs_and_the_objects_of_the_user_are_left_alone(folder):
    run(folder / "begun", [0])
    (folder / "mine.jsonl").write_bytes(b"mine")
    for path, message in ((folder / "begun", "another model"), (folder / "mine.jsonl", "Move it"), (folder, "other")):
        with pytest.raises(ConfigError, match=message):
            run(path, [0, 1], JOB | {"model": "n"}, total=2)
    assert (contents(folder / "begun"), contents(folder / "mine.jsonl")) == (b"0\n", b"mine")


def test_a_live_run_keeps_others_out(folder, monkeypatch, quick_lease):
    monkeypatch.setattr(objects, "_MISSED_BEATS", 10_000)
    with (output := Output(folder)).claim():
        with pytest.raises(ConfigError, match="Another run is writing"):
            run(folder, [0])
        save_part(output.folder, 0, b"0\n")


def test_a_run_that_wakes_after_a_takeover_changes_nothing(folder, monkeypatch):
    monkeypatch.setattr(objects, "_BEAT_SECONDS", 600)
    with (paused := Output(folder)).claim():
        paused.begin(JOB, 8)
        monkeypatch.setattr(objects, "_MISSED_BEATS", 0)
        with (taker := Output(folder)).claim():
            taker.begin(JOB | {"model": "n"}, 8)
            save_part(taker.folder, 0, b"0\n")
        with pytest.raises(ConfigError, match="Another run has taken over"):
            save_part(pickle.loads(pickle.dumps(paused.folder)), 1, b"stale\n")
    assert run(folder, [], JOB | {"model": "n"}) == {0}


def test_a_wrong_bucket_password_or_option_is_named(s3, monkeypatch):
    with pytest.raises(ConfigError, match=r"Cannot \w+ s3://absent/out.*NO_SUCH_BUCKET"):
        run(parse_location("", "s3://absent/out?region=us-east-1"), [0])
    with pytest.raises(ConfigError, match=r"--input s3://jobs/absent\.csv does not exist"):
        Input(parse_location("", s3.format("absent.csv")), {})
    with pytest.raises(ConfigError, match="colour"):
        Input(parse_location("", s3.format("in.csv") + "&colour=red"), {})
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(ConfigError, match=r"ACCESS_DENIED.*Check the URL, the credentials"):
        Input(parse_location("", "s3://other/in.csv?region=us-east-1"), {})


@pytest.mark.full
def test_a_killed_driver_redoes_no_saved_row_and_each_id_comes_once(folder):
    rows, source, out = 200, folder / "in.jsonl", folder / "out.jsonl"
    source.write_bytes("".join(json.dumps({"id": f"id{n}", "prompt": str(n)}) + "\n" for n in range(rows)).encode())
    with private_home() as home, fake_server() as server:
        args = [MODEL, "-i", source.url, "-o", out.url, "--endpoint", server.url]
        stall(server, 0, 9, 100)
        first = batch(home, *args)
        first.wait_for(lambda: len(saved_parts(Output(out).folder)) == rows // 8 - 3, "all parts but the slow ones")
        assert "Another run is writing" in batch(home, *args).ends(1)
        first.process.kill()
        wait_until_all_end(home)
        assert not out.exists()

        stall(server)
        server.asked.clear()
        assert "Resuming: 176 of 200 rows" in batch(home, *args).ends()
        assert sorted(int(body["prompt"]) for body in server.asked) == [*range(16), *range(96, 104)]
    answers = [json.loads(line) for line in contents(out).splitlines()]
    assert [(row["custom_id"], row["response"]["body"]["choices"][0]["text"]) for row in answers] == [
        (f"id{n}", str(n)) for n in range(rows)
    ]
