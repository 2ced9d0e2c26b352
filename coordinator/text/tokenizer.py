"""A checkpoint's tokenizer, read without transformers, which would import torch."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import tokenizers

from shardline.coordinator.text.conversion import converted_tokenizer
from shardline.errors import ConfigError
from shardline.files import read_json_object, read_text

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Byte-level vocabularies spell a printable byte as itself, and the others in order from U+0100 on.
_PRINTABLE_BYTES = [byte for byte in range(256) if byte != 0x20 and chr(byte).isprintable()]
_BYTE_OF_CHARACTER = {chr(byte): byte for byte in _PRINTABLE_BYTES} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE_BYTES}))
}


class Tokenizer:
    """Safe to share between threads."""

    def __init__(self, backend: tokenizers.Tokenizer, config: Mapping[str, Any]) -> None:
        """`config` holds what tokenizer_config.json does."""
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = bool(config.get("split_special_tokens"))
        # Such as {"bos_token": "<s>"}: chat templates use these names.
        self.named_tokens = _named_tokens(config)
        _add_configured_tokens(backend, config, list(self.named_tokens.values()))
        added = backend.get_added_tokens_decoder()
        self.added_tokens: dict[str, int] = {token.content: token_id for token_id, token in added.items()}
        self.special_ids = frozenset(token_id for token_id, token in added.items() if token.special)
        eos = self.named_tokens.get("eos_token")
        self.eos_token_id: int | None = None if eos is None else backend.token_to_id(eos)
        self.longest_token_length = max(map(len, backend.get_vocab()), default=1)
        self._backend = backend
        self._byte_level = backend.decoder is not None and backend.decoder.decode(["\u0120"]) == " "
        self._bytes: dict[int, bytes] = {}
        if self._byte_level:  # Added tokens are plain text, not spelled in bytes.
            self._bytes = {token_id: token.content.encode() for token_id, token in added.items()}

    @classmethod
    def load(cls, folder: Path) -> Self:
        path = folder / "tokenizer.json"
        if not path.exists():
            with converted_tokenizer(folder) as converted:
                return cls.load(converted)
        definition = read_text(path)
        try:
            backend = tokenizers.Tokenizer.from_str(definition)
        except Exception as error:  # The library raises nothing narrower.
            raise ConfigError(f"{path} is not a valid tokenizer: {error}. Download it again.") from error
        try:
            return cls(backend, read_tokenizer_config(folder))
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ConfigError(
                f"The special tokens in {folder / 'tokenizer_config.json'} are malformed ({error!r}). "
                "Correct it or download it again."
            ) from error

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """As in transformers, tokenizer.json alone says whether BOS is added, not `add_bos_token`."""
        # Unlike encode(), the batch form releases the GIL.
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        token_ids: list[int] = encoding.ids
        return token_ids

    def definition(self) -> str:
        """The text of tokenizer.json, with the tokens that tokenizer_config.json adds."""
        text: str = self._backend.to_str()
        return text

    def token_bytes(self, token_id: int) -> bytes:
        """What a token adds to the text before it, which may be part of a character."""
        piece = self._bytes.get(token_id)
        if piece is None:
            piece = self._bytes[token_id] = self._spell(token_id)
        return piece

    def _spell(self, token_id: int) -> bytes:
        token = self._backend.id_to_token(token_id)
        if token is None:  # Models pad their vocabulary past the tokenizer's.
            return b""
        if self._byte_level and all(character in _BYTE_OF_CHARACTER for character in token):
            return bytes(_BYTE_OF_CHARACTER[character] for character in token)
        if fallback := _FALLBACK_BYTE.fullmatch(token):
            return bytes.fromhex(fallback[1])
        # Decoders drop the space that starts a text, so read the token where it follows another.
        once: str = self._backend.decode([token_id], skip_special_tokens=False)
        twice: str = self._backend.decode([token_id, token_id], skip_special_tokens=False)
        return twice[len(once) :].encode()


def read_tokenizer_config(folder: Path) -> dict[str, Any]:
    path, legacy = folder / "tokenizer_config.json", folder / "special_tokens_map.json"
    config = read_json_object(path) if path.exists() else {}
    if "added_tokens_decoder" not in config and legacy.exists():
        config |= read_json_object(legacy)
    return config


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _named_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    named = {name: token for name, token in config.items() if name.endswith("_token")}
    if isinstance(config.get("extra_special_tokens"), dict):
        named |= config["extra_special_tokens"]
    contents = {name: _content(token) for name, token in named.items()}
    return {name: content for name, content in contents.items() if content and isinstance(content, str)}


def _add_configured_tokens(backend: tokenizers.Tokenizer, config: Mapping[str, Any], named: list[str]) -> None:
    """Fine-tunes often declare their new tokens in tokenizer_config.json alone."""
    declared = config.get("added_tokens_decoder") or {}
    tokens = []
    for token_id in sorted(declared, key=int):
        entry = declared[token_id]
        flags = {flag: entry[flag] for flag in _TOKEN_FLAGS if flag in entry}
        if entry["content"] in named:
            flags["special"] = True
        tokens.append(tokenizers.AddedToken(entry["content"], **flags))
    backend.add_tokens(tokens)
    special = list(named)
    for key in ("additional_special_tokens", "extra_special_tokens"):
        if isinstance(config.get(key), list):
            special += map(_content, config[key])
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    backend.add_special_tokens([token for token in special if token not in known])
