"""Reading the vocabularies that are released in tiktoken's form: Kimi's tiktoken.model and Mistral's tekken.json."""

from base64 import b64decode
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from shardline.errors import ConfigError
from shardline.system.files import read_json_object, read_text

# Byte-level vocabularies spell a printable byte as itself, and the others in order from U+0100 on.
_PRINTABLE_BYTES = [byte for byte in range(256) if byte != 0x20 and chr(byte).isprintable()]
BYTE_OF_CHARACTER = {chr(byte): byte for byte in _PRINTABLE_BYTES} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE_BYTES}))
}
_CHARACTER_OF_BYTE = {byte: character for character, byte in BYTE_OF_CHARACTER.items()}

# Kimi's file holds only the ranks. Its pattern and the number of its control tokens are in the checkpoint's Python.
_UPPER, _LOWER = (rf"[{cases}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for cases in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
_LEAD, _CONTRACTION = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_KIMI_PATTERN = (
    rf"\p{{Han}}+|{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_KIMI_CONTROL_TOKENS = 256

# Files up to version 7 do not list theirs.
_TEKKEN_CONTROLS = (
    "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS] [TOOL_CALLS] "
    "[IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]"
)
_TEKKEN_CONFIG = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "add_bos_token": True}

Loaded = tuple[tokenizers.Tokenizer, Mapping[str, Any]]


def read_tiktoken_file(folder: Path, config: Mapping[str, Any]) -> Loaded | None:
    """The backend and its config, or None if the folder has neither file. `config` is tokenizer_config.json's."""
    for name, read in (("tekken.json", _read_tekken), ("tiktoken.model", _read_kimi)):
        if (path := folder / name).exists():
            try:
                return read(path, config)
            except (AttributeError, KeyError, TypeError, ValueError) as error:
                raise ConfigError(f"{path} is not a valid vocabulary ({error!r}). Download it again.") from error
    return None


def _read_kimi(path: Path, config: Mapping[str, Any]) -> Loaded:
    declared = {int(number): token["content"] for number, token in config.get("added_tokens_decoder", {}).items()}
    if "<|im_middle|>" not in declared.values():
        raise ConfigError(f"{path} does not say how to split text, and only Kimi's is known. Add a tokenizer.json.")
    ranks = {int(rank): piece for piece, rank in map(str.split, read_text(path).splitlines())}
    pieces = [ranks[rank] for rank in range(len(ranks))]
    ids = range(len(pieces), max(len(pieces) + _KIMI_CONTROL_TOKENS, max(declared) + 1))
    backend = _backend(_KIMI_PATTERN, pieces, after=[declared.get(i, f"<|reserved_token_{i}|>") for i in ids])
    backend.add_special_tokens([f"<|reserved_token_{i}|>" for i in ids if i not in declared])
    return backend, config


def _read_tekken(path: Path, config: Mapping[str, Any]) -> Loaded:
    file = read_json_object(path)
    size, reserved = file["config"]["default_vocab_size"], file["config"]["default_num_special_tokens"]
    listed = {token["rank"]: token["token_str"] for token in file.get("special_tokens") or ()}
    names = listed or dict(enumerate(_TEKKEN_CONTROLS.split()))
    controls = [names.get(rank, f"<SPECIAL_{rank}>") for rank in range(reserved)]
    pieces = [token["token_bytes"] for token in file["vocab"][: size - reserved]]
    backend = _backend(file["config"]["pattern"], pieces, before=controls)
    backend.add_special_tokens(controls)
    return backend, {**_TEKKEN_CONFIG, **config}


def _backend(
    pattern: str, pieces: Sequence[str], before: Sequence[str] = (), after: Sequence[str] = ()
) -> tokenizers.Tokenizer:
    """`pieces` are in base64, by rank. `before` and `after` are the tokens whose ids lie around theirs."""
    spelled = [b64decode(piece, validate=True).decode("latin-1").translate(_CHARACTER_OF_BYTE) for piece in pieces]
    known = set(spelled)
    # tiktoken joins whichever neighbours make the token of lowest rank, so each way to split a token is a merge.
    merges = [
        (left, token[cut:])
        for token in spelled
        for cut in range(1, len(token))
        if (left := token[:cut]) in known and token[cut:] in known
    ]
    vocab = {token: token_id for token_id, token in enumerate([*before, *spelled, *after])}
    backend = tokenizers.Tokenizer(models.BPE(vocab, merges, ignore_merges=True))
    split = pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence([split, to_bytes]), decoders.ByteLevel()
    return backend
