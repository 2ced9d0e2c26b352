"""Against a stand-in for the Hub on loopback."""

import hashlib
import json
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from shardline.checkpoint import hub
from shardline.config.settings import Settings
from shardline.coordinator.preflight import fetch_draft
from shardline.coordinator.start_up import start_up
from shardline.errors import ConfigError
from shardline.models.families import load_model_spec
from shardline.worker.process.joining import find_draft
from tests.configs import LLAMA
from tests.coordinator.front.scripted import settings

COMMIT = "1" * 40
FILES = dict.fromkeys(
    ["config.json", "generation_config.json", "tokenizer.json", "vocab.json", "modeling.py"], "{}"
) | {
    "model.safetensors.index.json": json.dumps({"weight_map": {"weight": "part-1.safetensors"}}),
    "part-1.safetensors": "needed",
    "consolidated.safetensors": "a second copy",
    "pytorch_model.bin": "a pickle",
}


class FakeHub(BaseHTTPRequestHandler):
    def do_GET(self):
        name = self.path.split("?")[0].rsplit("/", 1)[-1]
        name = next((file for file in FILES if file.endswith(f"/{name}")), name)
        if busy := self.server.busy.get((self.command, name)):
            status, retry_after = busy.pop(0)
            self.reply(status, "", retry_after=retry_after)
        elif "/org/gated/resolve" in self.path:
            self.reply(403, "", "GatedRepo")
        elif "/org/unknown" in self.path:
            self.reply(404, "", "RepoNotFound")
        elif "/no-such-branch" in self.path:
            self.reply(404, "", "RevisionNotFound")
        elif self.path.startswith("/api/models/"):
            listing = {"id": "org/model", "sha": COMMIT, "siblings": [{"rfilename": name} for name in FILES]}
            self.reply(200, json.dumps(listing))
        elif name in FILES:
            self.reply(200, FILES[name])
        else:
            self.reply(404, "", "EntryNotFound")

    do_HEAD = do_GET

    def reply(self, status, text, error_code="", retry_after=None):
        self.send_response(status)
        if retry_after:
            self.send_header("Retry-After", retry_after)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("X-Error-Code", error_code)
        self.send_header("ETag", hashlib.sha256(text.encode()).hexdigest())
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def fake_hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), FakeHub) as server:
        server.busy = {}  # By method and name, the next answers' status and Retry-After.
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield server
        server.shutdown()


def test_each_stage_fetches_only_what_it_needs():
    source = hub.locate("org/model")
    held = {"config.json"}
    for weights, tokenizer, added in [
        (False, False, {"generation_config.json"}),
        (False, True, {"tokenizer.json"}),
        (True, True, {"model.safetensors.index.json", "part-1.safetensors"}),
    ]:
        assert {file.name for file in source.folder.iterdir()} == held
        source.download(weights=weights, tokenizer=tokenizer)
        held |= added
    assert {file.name for file in source.folder.iterdir()} == held


@pytest.mark.parametrize("name", ["added_tokens.json", "additional_chat_templates/tool_use.jinja"])
def test_the_tokenizers_other_files_are_fetched(monkeypatch, name):
    monkeypatch.setitem(FILES, name, "{}")
    source = hub.locate("org/model")
    source.download(weights=False, tokenizer=True)
    assert (source.folder / name).read_text() == "{}"


async def test_a_broken_tokenizer_is_refused_before_the_weights_download(monkeypatch, tmp_path):
    monkeypatch.setitem(FILES, "config.json", json.dumps(LLAMA))
    cluster, fronts = SimpleNamespace(supervisor=object()), SimpleNamespace(launch=SimpleNamespace(host="::1"))
    with pytest.raises(ConfigError, match="not a valid tokenizer"):
        await start_up(settings(model="org/model", device="cpu"), cluster, fronts)
    assert not list(tmp_path.rglob("*.safetensors"))


def test_only_a_cached_model_works_offline(monkeypatch):
    folder = hub.fetch_config("org/model")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    source = hub.locate("org/model")
    source.download(weights=False, tokenizer=False)
    assert source.folder == folder
    with pytest.raises(ConfigError, match=r"org/other is not a folder here.*offline"):
        hub.locate("org/other")


@pytest.mark.parametrize(
    ("model", "revision", "message"),
    [
        ("org/gated", None, "gated.*HF_TOKEN"),
        ("org/unknown", None, "neither a folder here nor a model on the Hub"),
        ("org/model", "no-such-branch", "no revision 'no-such-branch'"),
        ("./models/typo", None, "no folder models/typo"),
        (__file__, None, "is a file"),
        ("", None, "empty"),
    ],
)
def test_a_model_that_cannot_be_found_says_why(model, revision, message):
    with pytest.raises(ConfigError, match=message):
        hub.locate(model, revision)


@pytest.fixture
def waits(monkeypatch):
    monkeypatch.setattr(time, "sleep", (waits := []).append)
    return waits


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("asked", [("GET", "model"), ("HEAD", "config.json"), ("GET", "part-1.safetensors")])
def test_a_busy_hub_is_asked_again(fake_hub, waits, status, asked):
    fake_hub.busy[asked] = [(status, "20")] * 8
    source = hub.locate("org/model")
    source.download(weights=True, tokenizer=False)
    assert (source.folder / "part-1.safetensors").read_text() == "needed"
    assert not fake_hub.busy[asked] and max(waits) >= 20


def test_retry_after_may_be_seconds_a_date_or_nonsense(fake_hub, waits):
    date = formatdate(time.time() + 100, usegmt=True)
    fake_hub.busy["GET", "model"] = [(429, "40"), (503, date), (503, "soon"), (503, None)]
    hub.locate("org/model")
    assert 80 < waits.pop(1) < 101
    assert [int(wait) for wait in waits] == [40, 4, 8]


def test_a_hub_that_stays_busy_is_given_up(fake_hub, waits):
    fake_hub.busy["GET", "model"] = [(503, None)] * 100
    with pytest.raises(ConfigError, match="503"):
        hub.locate("org/model")
    assert 300 < sum(waits) <= 360


def test_a_cached_copy_waits_for_a_busy_hub_only_if_it_is_incomplete(fake_hub, waits):
    folder = hub.fetch_config("org/model")
    fake_hub.busy = {("GET", name): [(429, "60")] for name in ("model", COMMIT)}
    source = hub.locate("org/model")
    source.download(weights=False, tokenizer=False)
    assert not waits
    source.download(weights=True, tokenizer=False)
    assert len(waits) == 1 and (folder / "part-1.safetensors").exists()


def test_an_adapter_is_refused_before_any_weights_download(monkeypatch):
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        monkeypatch.setitem(FILES, name, "{}")
    source = hub.locate("org/model")
    with pytest.raises(ConfigError, match="org/model holds a PEFT adapter"):
        source.download(weights=True, tokenizer=False)
    assert not list(source.folder.glob("*.safetensors"))


def test_modelopts_file_comes_with_the_config(monkeypatch):
    monkeypatch.setitem(FILES, "config.json", json.dumps(LLAMA))
    monkeypatch.setitem(FILES, "hf_quant_config.json", '{"quantization": {"quant_algo": "NVFP4"}}')
    assert load_model_spec(hub.fetch_config("org/model"), {}).has_format("fp4")


def test_a_folder_needs_a_config(tmp_path):
    with pytest.raises(ConfigError, match=r"no config\.json"):
        hub.locate(str(tmp_path))
    (tmp_path / "config.json").touch()
    assert hub.fetch_config(str(tmp_path)) == tmp_path


def test_a_folders_path_is_made_plain_unless_that_would_name_another(tmp_path):
    (tmp_path / "models" / "old").mkdir(parents=True)
    (tmp_path / "models" / "config.json").touch()
    (tmp_path / "link").symlink_to(tmp_path / "models" / "old")
    assert hub.fetch_config(f"{tmp_path}/models/old/..") == tmp_path / "models"
    assert hub.fetch_config(f"{tmp_path}/link/..").samefile(tmp_path / "models")


@pytest.mark.parametrize(
    ("removed", "lacking"),
    [
        (["tokenizer.json"], "the tokenizer"),
        (["part-1.safetensors"], "weights"),
        (["tokenizer.json", "part-1.safetensors", "model.safetensors.index.json"], "the tokenizer and weights"),
    ],
)
def test_a_partly_cached_model_says_what_it_lacks_and_why(monkeypatch, removed, lacking):
    online = hub.locate("org/model")
    online.download(weights=True, tokenizer=True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.locate("org/model").download(weights=True, tokenizer=True)
    for name in removed:
        (online.folder / name).unlink()
    with pytest.raises(ConfigError, match=rf"cached copy of org/model lacks {lacking}\. .*offline"):
        hub.locate("org/model").download(weights=True, tokenizer=True)


@pytest.mark.parametrize("own_workers", [True, False])
def test_workers_load_the_commit_of_the_draft_model_that_the_coordinator_checked(own_workers):
    config = {"model": "org/model-eagle3", "num_speculative_tokens": 3}
    told = fetch_draft(Settings("m", speculative_config=config), own_workers)
    assert told.speculation.revision == (None if own_workers else COMMIT)
    assert (hub.fetch_config(config["model"]) / "part-1.safetensors").exists() == own_workers
    found = find_draft(SimpleNamespace(note=print), Settings.from_coordinator("m", told.for_workers())).speculation
    assert found.method == "eagle3" and Path(found.model).name == COMMIT
    assert Path(found.model, "part-1.safetensors").exists()


def test_a_worker_that_lacks_the_draft_models_folder_says_so(tmp_path):
    config = {"method": "dflash", "model": str(tmp_path / "gone"), "num_speculative_tokens": 3}
    with pytest.raises(ConfigError, match="gone, which this machine lacks"):
        find_draft(None, Settings("m", speculative_config=config))


def test_an_adapter_is_fetched_by_its_commit_and_then_needs_no_hub(monkeypatch):
    with pytest.raises(ConfigError, match="org/model"):
        hub.fetch_adapter("org/model")
    files = {"adapter_config.json": "{}", "adapter_model.safetensors": "factors"}
    for name, text in files.items():
        monkeypatch.setitem(FILES, name, text)
    folder = hub.fetch_adapter("org/lora")
    assert folder.name == COMMIT and {file.name: file.read_text() for file in folder.iterdir()} == files
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert hub.fetch_adapter("org/lora", COMMIT) == hub.fetch_adapter("org/lora") == folder


def test_tensors_are_named_without_their_weights(monkeypatch, tmp_path):
    assert list(hub.locate("org/model").tensor_names()) == ["weight"]
    header = json.dumps({"only": {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]}})
    monkeypatch.setitem(FILES, "model.safetensors", len(header).to_bytes(8, "little").decode() + header + "1")
    assert list(hub.locate("org/model").tensor_names()) == ["only"]
    monkeypatch.setitem(FILES, "model.safetensors", "no header")
    assert not hub.locate("org/model").tensor_names() and not list(tmp_path.rglob("*.safetensors"))


def test_an_unknown_users_home_is_a_missing_folder():
    with pytest.raises(ConfigError, match="There is no folder ~no-such-user/model"):
        hub.locate("~no-such-user/model")
