"""Chats with images, from the front's reading to a real scheduler and runner, against transformers."""

from dataclasses import replace
from itertools import count

import pytest
import torch
from safetensors.torch import load_file

from shardline.config.settings import Settings
from shardline.contracts.sampling import Sampling
from shardline.coordinator.cluster.capacity import fit_capacity
from shardline.coordinator.front.chat_prompt import read_chat_prompt
from shardline.coordinator.front.request import read_request
from shardline.coordinator.front.served_model import ServedModel
from shardline.coordinator.scheduling.request import Request
from shardline.coordinator.scheduling.scheduler import Scheduler
from shardline.errors import ConfigError
from shardline.models.costs import weight_bytes
from shardline.models.families import load_model_spec, with_tower
from shardline.models.towers import EncoderLimits
from shardline.v1.worker_pb2 import Loaded
from shardline.worker.process.startup import Startup
from tests.checkpoints import edit_tensors
from tests.draft_models import drafting, save_draft
from tests.e2e.reference import LOGPROB_TOLERANCE, TIE
from tests.images import FAMILIES, IMAGE_IDS, chat, picture, reference_inputs, reference_logprobs, save_image_model
from tests.serving import full
from tests.worker.driver import Driver

WIDE, OTHER, TALL = picture(61, 37, 1), picture(61, 37, 2), picture(20, 45, 3)


class Served:
    def __init__(self, folder, family, step_tokens=96, edit=None, text=None, **options):
        self.model, self.processor = save_image_model(folder, family, **text or {})
        if edit:
            edit(folder)
        settings = Settings(str(folder))
        spec = with_tower(load_model_spec(folder, {}), folder, settings)
        self.front, self.driver = (
            ServedModel.load(folder, spec, settings),
            Driver(folder, step_tokens=step_tokens, **options),
        )
        self.limit_encoder(spec.tower.limits(step_tokens))
        self.steps, run = [], self.driver.runner.run
        self.driver.runner.run = lambda step: self.steps.append(step) or run(step)

    def limit_encoder(self, limits):
        self.driver.scheduler = Scheduler(replace(self.driver.limits, tower=limits))

    def request(self, parts, tokens=5, salt=b""):
        prompt, reader = read_chat_prompt({"messages": chat(*parts)}), self.front.images
        pictures = [reader.decode(0, *reader.fetch(0, source)) for source in prompt.image_sources]
        (job,) = self.front.prepare(read_request([replace(prompt, image_sources=(), pictures=pictures)], {}), 512)
        sampling = Sampling(
            max_tokens=tokens, seed=0, temperature=0, logprobs=0, logit_bias=dict.fromkeys(IMAGE_IDS, -100)
        )
        request = Request(job.prompt, sampling, salt)
        request.set_images(job.images)
        return request

    def check(self, *chats, tokens=5, salt=b""):
        """All at once."""
        requests = self.driver.run([self.request(parts, tokens, salt) for parts in chats])
        for parts, request in zip(chats, requests, strict=True):
            self.assert_matches(parts, request)
        return requests

    def assert_matches(self, parts, request):
        inputs, output = reference_inputs(self.processor, *parts), request.tokens[request.prompt_length :].tolist()
        assert request.tokens[: request.prompt_length].tolist() == inputs["input_ids"][0].tolist()
        assert request.finish_reason == "length"
        expected = reference_logprobs(self.model, inputs, output)
        expected[:, IMAGE_IDS] = -100
        drawn = expected[range(len(output)), output]
        assert (expected.amax(1) - drawn).max() <= TIE
        assert (drawn - torch.tensor([each.logprob for each in request.logprobs])).abs().max() <= LOGPROB_TOLERANCE

    def encoded(self):
        """How many frames each step since the last call has encoded."""
        steps, self.steps[:] = list(self.steps), []
        return [len(step.images.new_images) for step in steps]


@pytest.mark.parametrize("family", [full(family) if "moe" in family else family for family in FAMILIES])
def test_each_family_matches_and_images_of_one_size_share_no_kv(tmp_path, family):
    served = Served(tmp_path, family)
    served.check(["Compare\n", WIDE, TALL, "and say which."], ["Only text, beside them."])
    (again,) = served.check(["Compare\n", WIDE, TALL, "and say which. Why?"])
    (other,) = served.check(["Compare\n", OTHER, TALL, "and say which."])
    assert again.cached_tokens > again.images[-1].start and other.cached_tokens <= other.images[0].start


@pytest.mark.parametrize("family", [family if family == "gemma3" else full(family) for family in FAMILIES])
def test_small_chunks_in_the_smallest_pool_with_preemption_and_recovery(tmp_path, family):
    served = Served(tmp_path, family, {"gemma3": 19, "gemma4": 71}.get(family, 7))
    chats, driver = (["First", WIDE, "then", TALL], [OTHER, "alone"], ["x" * 23, TALL]), served.driver
    requests, spec = [served.request(parts, 12) for parts in chats], served.front.spec
    groups, settings = driver.limits.groups, Settings("", block_size=16)
    for blocks in count(groups.blocks_for(1, 16)):
        loaded = Loaded(capacity_blocks=blocks, windows=groups.windows, state_blocks=groups.state_blocks)
        if fit_capacity(settings, spec, [loaded]).max_model_len >= requests[0].max_length:
            break
    driver.limits, waiting = replace(driver.limits, num_blocks=blocks), requests
    for steps in (1, 2, 3, 5, 8):  # Each new scheduler knows nothing of the worker's cache, as after a lost gang.
        served.limit_encoder(spec.tower.limits(driver.limits.max_step_tokens))
        driver.run(waiting, steps)
        waiting = driver.scheduler.take_all()
    served.limit_encoder(spec.tower.limits(driver.limits.max_step_tokens))
    assert waiting
    driver.run(waiting)
    for parts, request in zip(chats, requests, strict=True):
        served.assert_matches(parts, request)


@pytest.mark.parametrize("family", ["gemma3", full("qwen3_vl")])
def test_a_hit_may_end_inside_an_image(tmp_path, family):
    served = Served(tmp_path, family)
    (first,) = served.check(["abc", WIDE], tokens=1)
    image, request = first.images[0], served.request(["abc", WIDE])
    request.first_unscored, request.prompt_logprobs = 17, []  # This caps the hit.
    request.sampling = replace(request.sampling, prompt_logprobs=0)
    served.assert_matches(["abc", WIDE], served.driver.run([request])[0])
    assert image.start < request.cached_tokens < image.end


def test_a_recurrent_snapshot_inside_a_block_tells_images_apart(tmp_path):
    served = Served(tmp_path, "qwen3_5")
    first, same, other = (served.request(["x" * 8, picture(16, 16, seed)], 1) for seed in (1, 1, 2))
    assert first.images[0].start == 15
    for request in (first, same, other):
        request.tokens.insert(0, 60)  # So that the image starts a block, which the prompt does not fill.
        del request.tokens[22:]
        request.tokens.extend([] if request is first else [*first.tokens[22:], 61, 62])
        request.prompt_length, request.max_length = len(request.tokens), len(request.tokens) + 1
        request.set_images((replace(request.images[0], start=16),))
        served.driver.run([request])
    assert (same.cached_tokens, other.cached_tokens) == (22, 0)


def test_the_tower_keeps_to_its_budget_and_its_outputs_are_cached(tmp_path):
    served = Served(tmp_path, "idefics3", 256)
    served.limit_encoder(EncoderLimits(step_tokens=18, cache_tokens=9 * 7))
    (request,) = served.check([WIDE])
    assert len(request.images) == 7 and served.encoded()[:4] == [2, 2, 2, 1]
    served.check(["Another prefix", WIDE])
    assert not any(served.encoded())
    for parts, salt in (([WIDE], b"salt"), (["A third", WIDE], b"")):  # The first evicts what the second needs.
        served.check(parts, salt=salt)
        assert sum(served.encoded()) == len(served.driver.runner.images._outputs) == 7


def add_mtp_head(folder):
    """A copy of the model's own attention layer."""
    stored, prefix = load_file(folder / "model.safetensors"), "model.language_model.layers.1."
    head = {f"mtp.layers.0.{name.removeprefix(prefix)}": each for name, each in stored.items() if prefix in name}
    head |= {f"mtp.{name}.weight": torch.zeros(96) for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    edit_tensors(folder, lambda tensors: tensors.update(head | {"mtp.fc.weight": torch.eye(96).repeat(1, 2)}))


@pytest.mark.parametrize(("family", "method"), [("qwen3_5", "mtp"), full("qwen3_vl", "ngram"), full("gemma3", "ngram")])
def test_drafts(tmp_path, family, method):
    drafts = {"method": method, "num_speculative_tokens": 2} | ({"prompt_lookup_min": 1} if method == "ngram" else {})
    text = {"vocab_size": 320}  # So that some tokens repeat.
    served = Served(tmp_path, family, 20, add_mtp_head if method == "mtp" else None, text, drafts=drafts)
    served.check(["Compare", WIDE, "with", TALL], tokens=12 if method == "mtp" else 40)
    assert served.driver.scheduler.stats().draft_tokens


@pytest.mark.full
@pytest.mark.parametrize(("family", "method"), [("qwen3_vl", "dflash"), ("qwen3_5", "eagle3"), ("gemma3", "dflash")])
def test_draft_models(tmp_path, family, method):
    drafts = drafting(tmp_path / method, 3, method)
    served = Served(tmp_path, family, edit=lambda folder: save_draft(folder / method, folder, method), drafts=drafts)
    served.check(["Compare", WIDE, "with", TALL], tokens=12)
    assert served.driver.scheduler.stats().draft_tokens


@pytest.mark.parametrize("family", ["qwen3_vl", full("idefics3"), full("gemma3"), full("gemma4")])
def test_the_towers_weights_are_planned_and_accounted_for(tmp_path, family):
    def load(**flags):
        settings = Settings(str(tmp_path), device="cpu", **flags)
        spec = with_tower(load_model_spec(tmp_path, {}), tmp_path, settings)
        loaded = Startup(settings, tmp_path, 0, 0, 1).load(lambda *_: None).weight_bytes
        assert loaded == weight_bytes(spec, spec.shards(1)[0], 4, False)
        return loaded

    save_image_model(tmp_path, family)
    text_only = load(language_model_only=True)
    assert load() == load(load_format="dummy") > text_only == load(limit_mm_per_prompt={"image": 0})
    names = [name for name in load_file(tmp_path / "model.safetensors") if "vis" in name]
    edit_tensors(tmp_path, lambda tensors: tensors.update({f"{names[0]}_more": torch.ones(1)}))
    with pytest.raises(ConfigError, match="unexpected tensor"):
        load()
    edit_tensors(tmp_path, lambda tensors: [tensors.pop(name) for name in [*names, f"{names[0]}_more"]])
    with pytest.raises(ConfigError, match="--language-model-only"):
        load()
    assert load(language_model_only=True) == text_only
