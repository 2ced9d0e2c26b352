import math

import pytest

from shardline.cli.command_line import parse_settings
from shardline.config.settings import Settings
from shardline.config.speculation import Speculation
from shardline.errors import ConfigError

NGRAM = {"method": "ngram", "num_speculative_tokens": 3}
DFLASH = {"method": "dflash", "model": "z/b16", "num_speculative_tokens": 15}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({}, None),
        ({"method": "mtp"}, Speculation("mtp", 1)),
        ({"method": "deepseek_mtp", "num_speculative_tokens": 5, "model": None}, Speculation("mtp", 5)),
        (DFLASH | {"attention_backend": "flash_attn"}, Speculation("dflash", 15, model="z/b16")),
        (
            {"model": "r/8B-speculator.eagle3", "revision": "v1", "num_speculative_tokens": 3},
            Speculation("eagle3", 3, model="r/8B-speculator.eagle3", revision="v1"),
        ),
        ({"method": "suffix"}, Speculation("suffix", 7, range(1, 25), most_replies=10_000)),
        (
            {"method": "suffix", "num_speculative_tokens": 32, "suffix_decoding_max_cached_requests": 0},
            Speculation("suffix", 15, range(1, 25)),
        ),
        (NGRAM, Speculation("ngram", 3, range(5, 6))),
        (NGRAM | {"prompt_lookup_max": 4}, Speculation("ngram", 3, range(4, 5))),
        (NGRAM | {"prompt_lookup_min": 2, "prompt_lookup_max": 4}, Speculation("ngram", 3, range(2, 5))),
    ],
)
def test_workers_get_what_the_config_means(config, expected):
    assert (
        Settings.from_coordinator("m", Settings("m", speculative_config=config).for_workers()).speculation == expected
    )


def test_both_spellings_agree():
    dotted = ["--speculative-config.method", "mtp", "--speculative-config.num_speculative_tokens", "2"]
    whole = ["--speculative-config", '{"method":"mtp","num_speculative_tokens":2}']
    assert (
        parse_settings(["m", *dotted]).speculation == parse_settings(["m", *whole]).speculation == Speculation("mtp", 2)
    )


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"method": "eagle"}, '"eagle". Use mtp'),
        ({"method": "eagle3"}, 'lacks model, as in .*"num_speculative_tokens": 3'),
        ({"model": "z/DFlash"}, 'lacks num_speculative_tokens, as in {"method": "dflash", "model": "z/DFlash"'),
        (DFLASH | {"num_speculative_tokens": 16}, "from 1 to 15"),
        (DFLASH | {"model": 7}, "model is 7; it must be text"),
        (DFLASH | {"quantization": "awq"}, "it must be fp8"),
        (DFLASH | {"parallel_drafting": True}, "Keep only method, num_speculative_tokens, model, revision"),
        (DFLASH | {"forced_acceptance": 0.2}, "--load-format dummy"),
        ({"method": ["mtp"]}, "Use mtp"),
        ({"model": "small", "num_speculative_tokens": 2}, "names no method"),
        ({"method": "suffix", "suffix_decoding_max_cached_requests": -1}, "from 0 to"),
        *(({"method": "suffix", "suffix_decoding_max_spec_factor": bad}, "above 0") for bad in (0, "2", math.nan)),
        ({"method": "ngram"}, "lacks num_speculative_tokens"),
        *((NGRAM | {"num_speculative_tokens": bad}, "from 1 to 5") for bad in (0, 6, 1.5, "two", True)),
        (NGRAM | {"prompt_lookup_min": 4, "prompt_lookup_max": 2}, "prompt_lookup_min is 4; it must be at most 2"),
        ({"method": "mtp", "prompt_lookup_max": 2}, '"prompt_lookup_max", which mtp does not take'),
        ({"method": "mtp", "forced_acceptance": 0.7}, "only for `shardline bench`"),
    ],
)
def test_a_bad_config_is_refused_with_the_fix(config, message):
    with pytest.raises(ConfigError, match=message):
        Settings("m", speculative_config=config)


def test_a_step_must_hold_a_token_and_its_drafts():
    with pytest.raises(ConfigError, match="at least 4"):
        Settings("m", speculative_config=NGRAM, max_num_batched_tokens=3)
