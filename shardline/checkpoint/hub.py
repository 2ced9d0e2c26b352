"""From MODEL on the command line, a folder or a Hugging Face Hub name, to files on this machine."""

import io
import logging
import os
import random
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any, TypeVar

from huggingface_hub import HfApi, errors, hf_hub_download, try_to_load_from_cache
from huggingface_hub.utils import tqdm, validate_repo_id  # type: ignore[attr-defined]

from shardline.checkpoint.headers import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    INDEX_FILE,
    SINGLE_FILE,
    read_headers,
    read_index,
    read_weight_map,
    refuse_adapter,
)
from shardline.checkpoint.image_processor import PROCESSOR_FILES
from shardline.checkpoint.modules import module_files
from shardline.checkpoint.quantization import QUANTIZATION_FILES
from shardline.errors import ConfigError
from shardline.system.progress import byte_progress

log = logging.getLogger(__name__)

_CONFIG_FILE = "config.json"
_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/default.jinja",
    "additional_chat_templates/tool_use.jinja",
)
_UNCONVERTED_TOKENIZER_FILES = (
    *("vocab.json", "merges.txt", "tokenizer.model", "tekken.json", "tiktoken.model"),
    *("vocab.txt", "sentencepiece.bpe.model"),  # BERT's and XLM-RoBERTa's.
)
_TIMEOUT_SECONDS = 10
_PATIENCE_SECONDS = 360.0  # The Hub's rate limits reset every five minutes.
_PATIENCE_WITH_A_COPY_SECONDS = 5.0
_BUSY = (408, 429, 500, 502, 503, 504)
_LONGEST_BACKOFF_SECONDS = 30.0

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class ModelSource:
    """A model whose config.json is in `folder`. From the Hub, the rest may be yet to come."""

    folder: Path
    repo: str | None = None
    commit: str | None = None
    remote_files: Collection[str] = ()
    hub_failure: str | None = None  # Why `folder` is a cached copy that cannot be added to.
    hub_busy: bool = False  # That failure may pass.

    def download(self, *, weights: bool, tokenizer: bool) -> None:
        """Fetch what serving needs and `folder` lacks, all from the commit that config.json came from."""
        if self.hub_failure is not None and (lacking := self._lacking(weights, tokenizer)):
            if not (self.hub_busy and self.repo):
                raise ConfigError(f"The cached copy of {self.repo} lacks {' and '.join(lacking)}. {self.hub_failure}")
            source = _locate_on_hub(self.repo, self.folder.name, use_cached=False)
            return source.download(weights=weights, tokenizer=tokenizer)
        names = ["generation_config.json"]
        if tokenizer:
            names += _TOKENIZER_FILES
            if "tokenizer.json" not in self.remote_files:
                names += _UNCONVERTED_TOKENIZER_FILES
        if weights:
            refuse_adapter(self.repo or str(self.folder), self.remote_files)
            names += self._weight_files()
        for name in names:
            self._fetch(name)

    def tensor_names(self) -> Collection[str]:
        """Without downloading any weights. Empty if that cannot tell."""
        if not (self.folder / SINGLE_FILE).exists():
            if self.repo and SINGLE_FILE in self.remote_files:
                with suppress(Exception):  # A mirror may not serve part of a file.
                    read = HfApi().parse_safetensors_file_metadata
                    return read(self.repo, SINGLE_FILE, revision=self.commit, timeout=_TIMEOUT_SECONDS).tensors
                return ()
            self._fetch(INDEX_FILE)
            if (self.folder / INDEX_FILE).exists():
                return read_weight_map(self.folder)
            if self.repo or not any(self.folder.glob("*.safetensors")):
                return ()
        return read_headers(self.folder)

    def _lacking(self, weights: bool, tokenizer: bool) -> list[str]:
        """An interrupted download, or a run that needed less, leaves only part of a model in the cache."""
        held = {file.name for file in self.folder.iterdir()}
        lacking = []
        if tokenizer and held.isdisjoint(("tokenizer.json", *_UNCONVERTED_TOKENIZER_FILES)):
            lacking.append("the tokenizer")
        if weights and SINGLE_FILE not in held:
            if INDEX_FILE in held:
                whole = all((self.folder / name).exists() for name in read_index(self.folder))
            else:
                whole = any(name.endswith(".safetensors") for name in held)
            if not whole:
                lacking.append("weights")
        return lacking

    def _weight_files(self) -> list[str]:
        # Many repositories hold the weights twice, such as in consolidated.safetensors.
        if SINGLE_FILE in self.remote_files:
            return [SINGLE_FILE]
        if INDEX_FILE in self.remote_files:
            self._fetch(INDEX_FILE)
            return read_index(self.folder)
        return [name for name in self.remote_files if name.endswith(".safetensors") and "/" not in name]

    def _fetch(self, name: str) -> None:
        if self.repo is not None and name in self.remote_files and not (self.folder / name).exists():
            if name.endswith(".safetensors"):
                log.info("Downloading %s of %s", name, self.repo)
            _download(self.repo, name, self.commit)


def fetch_config(model: str, revision: str | None = None) -> Path:
    """The folder that holds the model's config.json. Neither weights nor tokenizer are downloaded."""
    return locate(model, revision).folder


def locate(model: str, revision: str | None = None) -> ModelSource:
    """Find the model and fetch its config.json, so that it can be refused before its weights download."""
    path = Path(os.path.expanduser(model))
    if not model.strip():
        raise ConfigError("The model is empty. Give a folder, or a Hub name such as Qwen/Qwen3-0.6B.")
    if path.is_dir():
        if not (path / _CONFIG_FILE).exists():
            refuse_adapter(str(path), [file.name for file in path.glob("adapter_*")])
            raise ConfigError(f"The folder {path} has no config.json. Give the folder that holds it.")
        if revision is not None:
            log.warning("--revision has no effect, since %s is a local folder.", model)
        plain = Path(os.path.abspath(path))  # Workers keep their weights only for the same spelling.
        return ModelSource(plain if plain.resolve() == path.resolve() else path.absolute())  # For `link/..`.
    if path.exists():
        raise ConfigError(f"{path} is a file. Give the folder that holds config.json and the weights.")
    try:
        validate_repo_id(model)
    except errors.HFValidationError:
        raise ConfigError(f"There is no folder {path}, and it is not a Hub name such as Qwen/Qwen3-0.6B.") from None
    return _locate_on_hub(model, revision)


def is_folder(source: str) -> bool:
    return Path(os.path.expanduser(source)).is_dir()


def fetch_adapter(source: str, commit: str | None = None) -> Path:
    """The folder of a PEFT adapter. One from the Hub is named by its commit."""
    if commit is None and is_folder(source):
        return Path(os.path.expanduser(source)).absolute()
    try:
        validate_repo_id(source)
    except errors.HFValidationError:
        raise ConfigError(f"The adapter {source!r} is neither a folder nor a Hub name.") from None
    return _download(source, ADAPTER_WEIGHTS, _download(source, ADAPTER_CONFIG, commit).parent.name).parent


def _locate_on_hub(repo: str, revision: str | None, use_cached: bool = True) -> ModelSource:
    cached = try_to_load_from_cache(repo, _CONFIG_FILE, revision=revision) if use_cached else None
    patience = _PATIENCE_WITH_A_COPY_SECONDS if isinstance(cached, str) else _PATIENCE_SECONDS
    try:
        info = _retrying(lambda: HfApi().model_info(repo, revision=revision, timeout=_TIMEOUT_SECONDS), patience)
    except Exception as error:  # Which HTTP library's errors these are depends on the client's version.
        if not isinstance(cached, str):
            raise _explain(repo, revision, error) from error
        log.info("Using the cached copy of %s, since the Hub did not supply it.", repo)
        failure, busy = str(_explain(repo, revision, error)), _busy_response(error) is not None
        return ModelSource(Path(cached).parent, repo, hub_failure=failure, hub_busy=busy)
    files = [file.rfilename for file in info.siblings or ()]
    if _CONFIG_FILE not in files:
        refuse_adapter(repo, files)
        raise ConfigError(f"{repo} has no config.json. Use a release in the transformers format, not GGUF.")
    # Asking by the revision's name records its commit in the cache, for use offline.
    folder = _download(repo, _CONFIG_FILE, revision).parent
    source = ModelSource(folder, repo, folder.name, files)
    for name in (*QUANTIZATION_FILES, *module_files(files)):
        source._fetch(name)
    for name in PROCESSOR_FILES:
        source._fetch(name)
    return source


def _download(repo: str, name: str, revision: str | None) -> Path:
    with byte_progress(name) as report:

        class Relay(tqdm):
            def __init__(self, *args: Any, **options: Any) -> None:
                super().__init__(*args, **options | {"file": io.StringIO(), "disable": False})  # type: ignore[no-untyped-call]

            def display(self, *args: Any, **options: Any) -> None:
                report(self.n, self.total or 0)

        try:
            return Path(_retrying(lambda: hf_hub_download(repo, name, revision=revision, tqdm_class=Relay)))
        except Exception as error:
            raise _explain(repo, revision, error) from error


def _explain(repo: str, revision: str | None, error: Exception) -> ConfigError:
    if isinstance(error, errors.GatedRepoError):
        return ConfigError(
            f"{repo} is gated. Accept its terms on its Hub page, then run `hf auth login` or set HF_TOKEN."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return ConfigError(f"{repo} has no revision '{revision}'. Give --revision a branch, tag or commit.")
    if isinstance(error, errors.RepositoryNotFoundError):
        return ConfigError(
            f"{repo} is neither a folder here nor a model on the Hub. Check the spelling; "
            "for a private model, run `hf auth login` or set HF_TOKEN."
        )
    reason = " ".join(str(error).split()).rstrip(".") or type(error).__name__
    return ConfigError(f"{repo} is not a folder here, and fetching it from the Hub failed: {reason}.")


def _retrying(request: Callable[[], _Result], patience: float = _PATIENCE_SECONDS) -> _Result:
    """Retry while the Hub is too busy to answer, for at most `patience` seconds in all."""
    backoff = 1.0
    while True:
        try:
            return request()
        except Exception as error:
            if (response := _busy_response(error)) is None:
                raise
            # Jitter keeps a gang's ranks from asking together.
            wait = max(_retry_after(response.headers.get("Retry-After", "")), backoff) + random.random()
            if (patience := patience - wait) < 0:
                raise
            log.info("The Hub answered %d. Trying again in %.0f s.", response.status_code, wait)
        time.sleep(wait)
        backoff = min(2 * backoff, _LONGEST_BACKOFF_SECONDS)


def _busy_response(error: BaseException | None) -> Any:
    """The 429 or 5xx response behind an error, or None. The client wraps some in errors of its own."""
    while error is not None:
        response = getattr(error, "response", None)
        if getattr(response, "status_code", None) in _BUSY:
            return response
        error = error.__cause__
    return None


def _retry_after(header: str) -> float:
    """The seconds to wait. The header holds a number or a date."""
    with suppress(ValueError):
        return int(header)
    with suppress(ValueError):
        return parsedate_to_datetime(header).timestamp() - time.time()
    return 0
