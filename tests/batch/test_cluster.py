"""Jobs on a real Ray cluster, with SmolLM2 on two workers, against what `serve` answers."""

import contextlib
import json
import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import openai
import psutil
import pytest
import torch
from openai.types.chat import ChatCompletion

from tests.batch.running import (
    RAY,
    Run,
    batch,
    descendants,
    free_port,
    private_home,
    ray_cluster,
    results,
    wait_until_all_end,
    write_rows,
)
from tests.checkpoints import SMOLLM2, smollm2_folder
from tests.serving import SHARDLINE, serve, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The openai client, of /v1/completions.

ROWS = 24  # Three parts.
FLAGS = ["--dtype", "float32", "--max-model-len", 128, "--num-gpu-blocks-override", 32]
# One part at a time, so that there is work left when the first is saved.
JOB = [SMOLLM2, *FLAGS, "--concurrency", 8, "--worker-timeout", 60]


def body(n: int) -> dict:
    if n == 1:
        return {"model": SMOLLM2, "messages": [{"role": "user", "content": "Hi"}], "temperature": 0, "max_tokens": 4}
    return {"model": SMOLLM2, "prompt": f"{n} plus {n} is", "temperature": n % 2, "seed": n, "max_tokens": 4}


def text(reply: dict) -> str:
    [choice] = reply["choices"]
    return choice["message"]["content"] if "message" in choice else choice["text"]


@pytest.fixture(scope="module")
def served() -> list[tuple[str, str]]:
    """Each id, with the text that `serve` gives the openai client."""
    smollm2_folder()
    with serve(SMOLLM2, *FLAGS) as server, ThreadPoolExecutor(ROWS) as threads:
        client = openai.OpenAI(base_url=f"{server.http_url}/v1", api_key="none")
        replies = threads.map(lambda n: (client.chat if n == 1 else client).completions.create(**body(n)), range(ROWS))
        return [(f"id{n}", text(reply.model_dump())) for n, reply in enumerate(replies)]


@pytest.fixture(scope="module")
def cluster():
    with ray_cluster("--num-cpus", 2) as cluster:
        yield cluster


@pytest.fixture
def files(tmp_path):
    urls = ["/v1/chat/completions" if n == 1 else "/v1/completions" for n in range(ROWS)]
    rows = [{"custom_id": f"id{n}", "method": "POST", "url": url, "body": body(n)} for n, url in enumerate(urls)]
    bad = ["{broken", rows[0], {"custom_id": "long", "prompt": "word " * 200}]
    return ["-i", write_rows(tmp_path / "it's $in.jsonl", rows + bad), "-o", tmp_path / "out"]


def check(output, served):
    *good, broken, repeated, long = results(output)
    assert [(row["custom_id"], text(row["response"]["body"])) for row in good] == served
    pinned = json.loads((output / ".shardline-batch").read_text())["system_fingerprint"]
    assert {row["response"]["body"]["system_fingerprint"] for row in good} == {pinned}
    assert ChatCompletion.model_validate(good[1]["response"]["body"]).usage.completion_tokens == 4
    assert [(row["error"]["code"], row["error"]["line"]) for row in (broken, repeated, long)] == [
        ("invalid_json", ROWS + 1),
        ("duplicate_custom_id", ROWS + 2),
        ("invalid_request", ROWS + 3),
    ]
    assert (long["response"]["status_code"], "128" in long["error"]["message"]) == (400, True)


def ranks(environment) -> list[psutil.Process]:
    return descendants(environment, "shardline.worker")


def wait_until_none_is_left(environment):
    wait_until(lambda: not ranks(environment) + descendants(environment, "shardline.system.child"), "the end", 60)


def first_part(run, tmp_path):
    return run.wait_for(lambda: next((tmp_path / "out").glob("part-0000000[012].jsonl"), None), "a part of good rows")


@pytest.mark.full
def test_a_submitted_job_survives_a_killed_worker_and_matches_serve(cluster, served, files, tmp_path):
    run = batch(cluster.environment, *JOB, "-tp", 2, *files, "--address", cluster.dashboard)
    first_part(run, tmp_path)
    victim, _ = ranks(cluster.environment)
    victim.kill()
    log = run.ends()
    check(tmp_path / "out", served)
    assert "Gang 0 is lost" in log and f"{ROWS} answers and 3 errors" in log
    wait_until_none_is_left(cluster.environment)


@pytest.mark.full
def test_a_cluster_needs_its_token(cluster, files):
    without = {name: value for name, value in cluster.environment.items() if name != "RAY_AUTH_TOKEN_PATH"}
    assert "set RAY_AUTH_TOKEN_PATH" in batch(without, *JOB, *files, "--address", cluster.dashboard).ends(1)


@pytest.mark.full
def test_a_killed_driver_leaves_nothing_and_ray_job_submit_resumes(cluster, served, files, tmp_path):
    run = batch(cluster.environment, *JOB, "-tp", 2, *files, "--address", cluster.dashboard)
    part = first_part(run, tmp_path)
    [driver] = [each for each in descendants(cluster.environment, "batch", "--") if each.pid != run.process.pid]
    driver.kill()
    assert "The same command resumes" in run.ends(1)
    wait_until_none_is_left(cluster.environment)
    saved = part.read_bytes()
    assert len(results(tmp_path / "out")) < ROWS

    # On other hardware too: two replicas of one rank.
    command = [*SHARDLINE, "batch", *JOB, "-dp", 2, *files]
    log = Run(cluster.environment, RAY, "job", "submit", "--address", cluster.dashboard, "--", *command).ends()
    assert "Resuming: " in log and "serves on replica-1-0" in log
    assert part.read_bytes() == saved  # A reply has a new id each time.
    check(tmp_path / "out", served)


@pytest.mark.full
def test_a_local_ray_and_its_workers_end_with_a_killed_driver(served, files, tmp_path):
    with private_home() as home:
        run = batch(home, *JOB, "-tp", 2, *files)
        part = first_part(run, tmp_path)
        run.process.kill()
        wait_until_all_end(home)
        saved = part.read_bytes()
        assert "another --dtype" in batch(home, *JOB, *files, "--dtype", "bfloat16").ends(1)
        batch(home, *JOB, "-tp", 2, *files).ends()
        assert part.read_bytes() == saved
        check(tmp_path / "out", served)
        wait_until_all_end(home)


@pytest.mark.full
@pytest.mark.parametrize("split", ["-tp", "-pp"])
def test_a_gang_spans_nodes_and_outlives_its_actor(served, files, tmp_path, split):
    with ray_cluster("--num-cpus", 1, host="127.0.0.2") as cluster:  # A node would not take 127.0.0.1 literally.
        cluster.add_node("--num-cpus", 1)
        run = batch(cluster.environment | {"RAY_ADDRESS": cluster.address}, *JOB, split, 2, *files)
        first_part(run, tmp_path)
        [worker] = descendants(cluster.environment, "worker", "--name=replica-0-1")
        worker.parent().kill()
        assert "replica-0-0" in run.ends()
        check(tmp_path / "out", served)
        wait_until_none_is_left(cluster.environment)


@pytest.mark.full
def test_each_replica_sees_only_the_gpus_that_ray_gave_it(files):
    with ray_cluster("--num-cpus", 0, "--num-gpus", 4) as cluster:  # Ray takes our word for them.
        run = batch(cluster.environment | {"RAY_ADDRESS": cluster.address}, *JOB, "-tp", 2, "-dp", 2, *files)
        seen = {}

        def both_started():
            for worker in descendants(cluster.environment, "worker", "--device=cuda", "--ranks=2"):
                with contextlib.suppress(psutil.Error):
                    seen[worker.pid] = worker.environ()["CUDA_VISIBLE_DEVICES"].split(",")
            return len(seen) == 2

        run.wait_for(both_started, "both workers")
        assert sorted(gpu for gpus in seen.values() for gpu in gpus) == ["0", "1", "2", "3"]
        run.process.send_signal(signal.SIGTERM)
        run.process.wait(120)
        wait_until_none_is_left(cluster.environment)


@pytest.mark.full
@pytest.mark.skipif(torch.cuda.is_available(), reason="The first replica must give up for want of a real GPU.")
def test_a_replica_that_gave_up_does_not_stand_for_one_that_is_never_placed(files):
    with ray_cluster("--num-cpus", 0, "--num-gpus", 1) as cluster:
        environment = cluster.environment | {"RAY_ADDRESS": cluster.address}
        log = batch(environment, *JOB, "-dp", 2, "--placement-timeout", 10, *files).ends(1)
        [error] = re.findall("^Error: .*", log, re.MULTILINE)
        assert "no free GPUs for another in 10 s" in error and "finds no usable GPU" in error
        wait_until_none_is_left(cluster.environment)


@pytest.mark.full
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-tp", 2, "-dp", 2], r"needs 4 CPU\(s\), and the Ray cluster has 2. Pass -dp 1"),
        (["--device", "cuda", "--placement-timeout", 2], "no free GPUs for a gang in 2 s"),
        (["--max-model-len", "1M"], "--max-model-len"),
        (["--num-gpu-blocks-override", 10**8], "--num-gpu-blocks-override"),
    ],
)
def test_a_job_that_cannot_start_says_why_once_and_leaves_nothing(cluster, files, tmp_path, flags, message):
    log = batch(cluster.environment, *JOB, *files, *flags, "--address", cluster.dashboard).ends(1)
    [error] = re.findall("^Error: .*", log, re.MULTILINE)
    assert re.search(message, error)
    assert "WARNING" not in log  # Ray's own.
    assert not (tmp_path / "out").exists()
    wait_until_none_is_left(cluster.environment)


@pytest.mark.full
def test_an_address_with_no_cluster_is_refused(cluster, files):
    run = batch(cluster.environment, *JOB, *files, "--address", f"127.0.0.1:{free_port()}")
    assert "No Ray cluster answers" in run.ends(1)


@pytest.mark.full
def test_ctrl_c_stops_a_submitted_job(cluster, files, tmp_path):
    run = batch(cluster.environment, *JOB, *files, "--address", cluster.dashboard)
    run.wait_for(lambda: ranks(cluster.environment), "a rank")
    run.process.send_signal(signal.SIGINT)
    run.ends(130)
    wait_until_none_is_left(cluster.environment)
    assert not (tmp_path / "out" / "_SUCCESS").exists()


PROGRAM = """
import json, sys, ray
from shardline.batch import generate

rows = ray.data.from_items(json.loads(sys.argv[1])).map(lambda row: row | {"mine": row["seed"]})
answers = generate(rows, sys.argv[2], max_tokens=4, dtype="float32", tensor_parallel_size=2, max_model_len=128)
json.dump(answers.take_all(), open(sys.argv[3], "w"))
"""


@pytest.mark.full
def test_the_function_maps_a_dataset_to_a_dataset(cluster, served, tmp_path):
    rows = [{name: body(n)[name] for name in ("prompt", "temperature", "seed")} for n in range(2, ROWS)]
    rows.append({"prompt": None, "temperature": 0, "seed": ROWS})
    environment = cluster.environment | {"RAY_ADDRESS": cluster.address}
    Run(environment, sys.executable, "-c", PROGRAM, json.dumps(rows), SMOLLM2, tmp_path / "out.json").ends()
    *good, bad = sorted(json.loads((tmp_path / "out.json").read_text()), key=lambda row: row["mine"])
    assert [(f"id{row['mine']}", row["generated_text"]) for row in good] == served[2:]
    assert (good[0]["error"], good[0]["completion_tokens"], good[0]["finish_reason"]) == (None, 4, "length")
    assert bad["generated_text"] is None and bad["error"].startswith("The row needs 'prompt', 'messages', ")
    wait_until_none_is_left(cluster.environment)


@pytest.mark.full
def test_ray_data_replans_as_often_as_before_once_a_job_has_ended(monkeypatch):
    from shardline.batch import cluster

    monkeypatch.setattr(cluster, "_plan", lambda options: ("CPU", []))
    monkeypatch.setattr(cluster.Cluster, "_start_coordinator", Mock())
    state = cluster.streaming_executor_state
    usual = state.WAIT_FOR_TASK_COMPLETION_TIMEOUT_S
    with contextlib.closing(cluster.Cluster(Mock())):
        assert usual < state.WAIT_FOR_TASK_COMPLETION_TIMEOUT_S
    assert usual == state.WAIT_FOR_TASK_COMPLETION_TIMEOUT_S
