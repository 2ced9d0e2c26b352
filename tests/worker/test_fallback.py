"""Real gangs on the CPU choose an all-reduce, with working and with broken peer access."""

import psutil
import pytest

from shardline import Client, UnavailableError
from shardline.worker.collectives.selection import FORCE
from tests.checkpoints import load_reference, save_random_checkpoint
from tests.e2e.reference import assert_greedy, generate_together, reference_logprobs
from tests.serving import full, launch, serve, wait_until, with_fault

FLAGS = ("-tp", 2, "--skip-tokenizer-init", "--max-num-batched-tokens", 600)
PROMPTS = [list(range(3, 303)), list(range(400, 700)), [5]]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return save_random_checkpoint(tmp_path_factory.mktemp("model"), "llama")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDLINE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def explanation(checkpoint, *flags, env=None):
    """The log's one line about the all-reduce, having checked the gang's tokens and that no probe is left."""
    with serve(checkpoint, *FLAGS, *flags, env=env) as server:
        replies = generate_together(server.grpc_address, PROMPTS, [3, 3, 8])
        assert [worker.children() for worker in server.workers().values()] == [[], []]
        log = server.log
    model = load_reference(checkpoint)
    for prompt, reply in zip(PROMPTS, replies, strict=True):
        assert_greedy(model, prompt, reply)
    assert "Error" not in log and "Traceback" not in log and "fork" not in log
    (line,) = [line for line in log.splitlines() if "all-reduce" in line.lower()]
    return line


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        full("missing", "peer access failed: worker 1 cannot open its peers' memory: not permitted"),
        ("corrupting", "got a wrong sum"),
        ("hanging", "peer access failed: it hung for 2 s"),
        full("crashing", "peer access failed: the probe of worker 1 crashed"),
    ],
)
def test_broken_peer_access_falls_back_and_is_not_cached(checkpoint, cache, fault, reason):
    line = explanation(checkpoint, env=with_fault(fault))
    assert line.startswith("All-reduce: gloo for all sizes") and reason in line
    assert not cache.exists()


@pytest.mark.full
def test_slow_peer_access_falls_back(checkpoint):
    assert "gloo for all sizes (ours is slower: " in explanation(checkpoint, env=with_fault("slow"))


@pytest.mark.full
def test_the_flag_forces_the_backend_without_a_trial(checkpoint):
    line = explanation(checkpoint, "--disable-custom-all-reduce", env=with_fault("hanging"))
    assert line == "All-reduce: gloo for all sizes (--disable-custom-all-reduce)."


@pytest.mark.full
def test_a_second_start_takes_the_cached_table_if_the_memory_still_opens(checkpoint):
    forced = {FORCE: "1"}
    first = explanation(checkpoint, env=forced)
    assert first.startswith("All-reduce: shared memory up to 512 tokens, gloo beyond")
    assert explanation(checkpoint, env=forced) == first.replace(").", "; cached).")
    assert "gloo for all sizes (peer access failed" in explanation(checkpoint, env=forced | with_fault("missing"))


@pytest.mark.full
def test_an_expired_wait_fails_the_gang_after_right_tokens_only(checkpoint):
    with serve(checkpoint, *FLAGS, "--max-restarts", 0, env=with_fault("stalling") | {FORCE: "1"}) as server:
        tokens = []
        with Client(server.grpc_address) as client, pytest.raises(UnavailableError, match="waited over 2 s"):
            for chunk in client.stream([5], max_tokens=100, temperature=0, ignore_eos=True):
                tokens += chunk.token_ids
        assert server.wait_exit() == 1
        assert server.log.count("waited over 2 s") == 1
    assert tokens and reference_logprobs(load_reference(checkpoint), [5], tokens).argmax(-1).tolist() == tokens


def test_a_hung_probe_does_not_outlive_a_killed_worker(checkpoint, tmp_path):
    pid_file = tmp_path / "pid"
    with launch(checkpoint, *FLAGS, env=with_fault("hanging_for_good") | {"TEST_PROBE_PID": str(pid_file)}) as server:
        probe = psutil.Process(int(wait_until(lambda: pid_file.exists() and pid_file.read_text(), "the probe")))
        probe.parent().kill()
        server.process.kill()
        wait_until(lambda: not server.workers(), "the workers and their probes to exit", seconds=30)
