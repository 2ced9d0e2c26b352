"""LoRA adapters for tests, and a scheduler and a runner that serve them in the test's own process."""

from collections import deque
from pathlib import Path
from queue import SimpleQueue

import torch
from safetensors.torch import load_file, save_file

from shardline.config.settings import Settings
from shardline.contracts.sampling import Sampling
from shardline.coordinator.adapters import complete_settings
from shardline.coordinator.scheduling.request import Request
from shardline.coordinator.scheduling.scheduler import Limits, Scheduler
from shardline.models.families import load_model_spec
from shardline.worker.process.startup import Startup
from tests.checkpoints import load_reference

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
MLP = ["gate_proj", "up_proj", "down_proj"]
FOUR = {
    "all": {"r": 8, "lora_alpha": 16, "target_modules": ATTENTION + MLP},
    "qv": {"r": 3, "lora_alpha": 5, "target_modules": ["q_proj", "v_proj"], "use_rslora": True},
    "up": {"r": 20, "lora_alpha": 10, "target_modules": ["up_proj", "o_proj"], "layers_to_transform": [1]},
    "patterned": {
        "r": 4,
        "target_modules": ["k_proj", "down_proj"],
        "rank_pattern": {r"0\.mlp\.down_proj": 6},
        "alpha_pattern": {"k_proj": 20},
    },
}


def save_adapter(folder: Path, base: Path, seed: int = 0, trained_on_text: bool = False, **config):
    """PEFT saves a random one, or one that has had a step of training. Returns PEFT's model with it."""
    from peft import LoraConfig, get_peft_model

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = get_peft_model(load_reference(base), LoraConfig(**{"init_lora_weights": trained_on_text} | config))
        if trained_on_text:
            tokens = torch.randint(100, 900, (1, 16))
            model(input_ids=tokens, labels=tokens).loss.backward()
            torch.optim.AdamW(model.parameters(), lr=0.05).step()
    model.save_pretrained(folder)
    return model.eval()


def edit_adapter(folder: Path, edit) -> None:
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "adapter_model.safetensors").items()}
    save_file(edit(tensors), folder / "adapter_model.safetensors")


def modules_of(folders: dict[str, Path]) -> list[str]:
    return [f"{name}={folder}" for name, folder in folders.items()]


class AdapterDriver:
    def __init__(self, base: Path, folders: dict[str, Path], blocks: int = 128, **flags):
        defaults = {
            "device": "cpu",
            "dtype": "float32",
            "block_size": 16,
            "max_num_seqs": 8,
            "max_num_batched_tokens": 64,
        }
        given = Settings(str(base), lora_modules=modules_of(folders), **defaults | flags)
        settings, registry = complete_settings(given, load_model_spec(base, given.hf_overrides, given.quantization))
        startup = Startup(settings, base, 0, 0, 1)
        loaded = startup.load(lambda *_: None)
        self.summary, self.runner, self.served = startup.finish(blocks), startup.runner, registry.served
        self.scheduler = Scheduler(
            Limits(
                blocks, settings.block_size, settings.max_num_seqs, loaded.max_step_tokens,
                speculation=settings.speculation, groups=self.runner.pool.layout.groups,
                adapter_slots=loaded.adapter_slots, host_adapters=loaded.host_adapters,
            )
        )  # fmt: skip

    def request(self, name: str | None, prompt: list[int], tokens: int) -> Request:
        return Request(prompt, Sampling(tokens, seed=0, temperature=0, logprobs=0, adapter=self.served.get(name)))

    def run(self, requests: list[Request]) -> list[Request]:
        scheduler, pending, replies = self.scheduler, deque(), SimpleQueue()
        for request in requests:
            scheduler.add(request)
        while pending or not all(request.ended for request in requests):
            while orders := scheduler.plan_loads():
                for order in orders:
                    self.runner.adapters.host.load(order, replies.put)
                    assert (loaded := replies.get(timeout=60)).error == "", loaded.error  # noqa: RUF018
                    scheduler.adapters.note_loaded(loaded.digest, failed=False)
            pending += map(self.runner.run, iter(scheduler.plan, None))
            result = pending.popleft().wait()
            result.busy_seconds = 0.001  # So that steps repeat.
            scheduler.record(result)
            scheduler.check()
        return requests
