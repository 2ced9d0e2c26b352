import json
import os
from pathlib import Path

from tests.commands import arguments_of

STORED = Path(__file__).parents[1] / "stored"


def test_a_config_file_means_what_it_did_to_the_first_release(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    then = json.loads((STORED / "config-v1.json").read_text())
    now = arguments_of("coordinator", "--config", str(STORED / "config-v1.yaml"))
    assert {name: now[name] for name in then} == then
    assert (os.environ["HF_TOKEN"], os.environ["HF_HUB_CACHE"]) == ("hf_example", "/models")
