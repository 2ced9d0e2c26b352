"""Gangs of unlike GPUs."""

import pytest

from shardline import Client
from shardline.errors import ConfigError
from shardline.worker.process.agreement import RankConfig, agree
from tests.checkpoints import load_reference, save_random_checkpoint
from tests.e2e.reference import reference_logprobs
from tests.serving import launch, serve, with_fault

FLAGS = ("-tp", 2, "--skip-tokenizer-init", "--max-num-seqs", 4, "--disable-custom-all-reduce")
H100 = RankConfig("H100", "nvidia", "bfloat16", True, 8192, 3072)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return save_random_checkpoint(tmp_path_factory.mktemp("model"), "llama")


def test_each_size_is_the_least_of_any_rank():
    assert agree([H100, H100._replace(graph_tokens=1536), H100._replace(step_tokens=2048)]) == (2048, 1536)


@pytest.mark.parametrize(
    ("other", "ending"),
    [
        ({"dtype": "float16", "has_kernels": False}, "or pass --dtype float16 --kernels reference."),
        ({"has_kernels": False}, "or pass --kernels reference."),
        ({"vendor": "amd"}, "`shardline worker --gang`."),
    ],
)
def test_ranks_that_cannot_run_alike_are_named_with_the_remedy(other, ending):
    with pytest.raises(ConfigError, match=r"Worker 0 \(H100, .* worker 2 \(Other, ") as refusal:
        agree([H100, H100, H100._replace(card="Other", **other)])
    assert str(refusal.value).endswith(ending)


def test_ranks_that_would_size_their_steps_apart_serve_together(checkpoint):
    prompt = list(range(3, 203))
    with serve(checkpoint, *FLAGS, env=with_fault("smaller_gpu")) as server, Client(server.grpc_address) as client:
        tokens = list(client.generate(prompt, max_tokens=8, temperature=0, ignore_eos=True).token_ids)
    assert len(tokens) == 8
    assert reference_logprobs(load_reference(checkpoint), prompt, tokens).argmax(-1).tolist() == tokens


def test_ranks_that_would_sum_in_two_dtypes_are_refused_once(checkpoint):
    with launch(checkpoint, *FLAGS, env=with_fault("other_dtype")) as server:
        assert server.wait_exit() == 1
        assert server.log.count("cannot form a gang") == 1 and "Traceback" not in server.log
        assert server.log.splitlines()[-1].endswith("or pass --dtype float16.")
