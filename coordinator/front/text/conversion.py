"""Making a tokenizer.json for a checkpoint that has only the older tokenizer files."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from shardline.errors import ConfigError

_OLDER_FILES = ("tokenizer.model", "vocab.json", "vocab.txt", "sentencepiece.bpe.model")
_TIMEOUT_SECONDS = 300
_FIX = "Add a tokenizer.json, or pass --skip-tokenizer-init to serve token ids only."

# It runs in a process of its own because transformers imports torch.
# A checkpoint's own tokenizer class is never run. Those beside a tokenizer.model, such as openPangu's, wrap
# SentencePiece and add BOS unless their config says otherwise.
_PROGRAM = """
import sys
from pathlib import Path
from sentencepiece import SentencePieceProcessor
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.models.auto.tokenization_auto import get_tokenizer_config
source, target = sys.argv[1:]
config, model = get_tokenizer_config(source, local_files_only=True), Path(source, "tokenizer.model")
if model.exists() and "auto_map" in config:
    pieces = SentencePieceProcessor(str(model))
    ids = {"bos_token": pieces.bos_id(), "eos_token": pieces.eos_id(), "unk_token": pieces.unk_id()}
    defaults = {"add_bos_token": True} | {name: pieces.id_to_piece(i) for name, i in ids.items() if i >= 0}
    missing = {name: value for name, value in defaults.items() if name not in config}
    tokenizer = PreTrainedTokenizerFast.from_pretrained(source, local_files_only=True, **missing)
else:
    tokenizer = AutoTokenizer.from_pretrained(source, local_files_only=True, trust_remote_code=False)
tokenizer.save_pretrained(target)
"""


@contextmanager
def converted_tokenizer(folder: Path) -> Iterator[Path]:
    """Yield a temporary folder that holds the checkpoint's tokenizer as tokenizer.json and its config."""
    if not any((folder / name).exists() for name in _OLDER_FILES):
        raise ConfigError(f"{folder} has no tokenizer. {_FIX}")
    failed = f"{folder} has no tokenizer.json, and transformers could not make one"
    with tempfile.TemporaryDirectory(prefix="shardline-tokenizer-") as target:
        # -P keeps the working directory, which may be the checkpoint, off the import path.
        command = [sys.executable, "-P", "-c", _PROGRAM, str(folder), target]
        try:
            result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired as error:
            raise ConfigError(f"{failed} in {_TIMEOUT_SECONDS} s. {_FIX}") from error
        if result.returncode or not (Path(target) / "tokenizer.json").exists():
            lines = result.stderr.decode(errors="replace").strip().splitlines() or ["it wrote no such file"]
            raise ConfigError(f"{failed} ({lines[-1]}). {_FIX}")
        yield Path(target)
