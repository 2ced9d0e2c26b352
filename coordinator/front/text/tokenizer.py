"""A checkpoint's tokenizer, read without transformers, which would import torch."""

import re
import secrets
from array import array
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import tokenizers

from shardline.coordinator.front.text.control_tokens import ChatText
from shardline.coordinator.front.text.conversion import converted_tokenizer
from shardline.coordinator.front.text.cuts import Cuts
from shardline.coordinator.front.text.tiktoken_files import BYTE_OF_CHARACTER, Loaded, read_tiktoken_file
from shardline.coordinator.front.text.token_cache import TokenCache
from shardline.errors import ConfigError
from shardline.system.files import read_json_object, read_text

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Many markers are not flagged special, but nor are the words and runs of spaces that some vocabularies add.
_MARKER = re.compile(r"[<\[|\uff5c].+[>\]|\uff5c]|^/\w+$")
# Among SentencePiece's pieces, only a user-defined one, such as openPangu's [unused9], has letters in brackets.
_MARKER_PIECE = re.compile(r"(?!<0x)[<\[].*[A-Za-z]{2}.*[>\]]")
# Gemma's vocabulary adds these as ordinary words.
_HTML_TAG = re.compile(
    r"</?(?:[abisu]|h[1-6]|t[dhr]|table|thead|tbody|tfoot|caption|blockquote|strong|em|su[bp]|code|html|body|img|span"
    r"|ul|li|div|iframe|footer)>"
)

_CHUNK_CHARACTERS = 2**14
_TOKENS_PER_CUT = 32  # More than cutting a text in two can add to its tokens.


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
        vocabulary = backend.get_vocab()
        self.longest_token_length = max(map(len, vocabulary), default=1)
        self._byte_level = backend.decoder is not None and backend.decoder.decode(["\u0120"]) == " "
        self.control_tokens = {
            token.content: token_id
            for token_id, token in added.items()
            if (not backend.encode_special_tokens if token.special else self._is_marker(token.content))
        }
        if not self._byte_level:
            pieces = filter(_MARKER_PIECE.fullmatch, vocabulary.keys() - self.added_tokens)
            self.control_tokens |= {piece: vocabulary[piece] for piece in pieces if self._is_marker(piece)}
        self._backend, self._config = backend, config
        self._cache = cache = TokenCache(Cuts(backend, vocabulary))
        self._chats = _ChatEncoder(backend, cache, self.control_tokens, self.named_tokens.get("unk_token", "<unk>"))
        self._before, self._after = _tokens_around_text(backend)
        bos = self.added_tokens.get(self.named_tokens.get("bos_token", ""))
        self._configured_bos = [bos] if bos is not None and config.get("add_bos_token") and not self._before else []
        self.has_byte_fallback = not self._byte_level and backend.token_to_id("<0x80>") is not None
        self._bytes: dict[int, bytes] = {}
        if self._byte_level:  # Added tokens are plain text, not spelled in bytes.
            self._bytes = {token_id: token.content.encode() for token_id, token in added.items()}

    @classmethod
    def load(cls, folder: Path) -> Self:
        path, config = folder / "tokenizer.json", read_tokenizer_config(folder)
        loaded: Loaded | None
        if path.exists():
            definition = read_text(path)
            try:
                loaded = tokenizers.Tokenizer.from_str(definition), config
            except Exception as error:  # The library raises nothing narrower.
                raise ConfigError(f"{path} is not a valid tokenizer: {error}. Download it again.") from error
        elif not (loaded := read_tiktoken_file(folder, config)):
            with converted_tokenizer(folder) as converted:
                return cls.load(converted)
        try:
            return cls(*loaded)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ConfigError(
                f"The tokens in {folder / 'tokenizer_config.json'} or added_tokens.json are malformed ({error!r}). "
                "Correct the file or download it again."
            ) from error

    def encode(self, text: str, add_special_tokens: bool, owner: bytes | None = None) -> list[int]:
        return self.encode_packed(text, add_special_tokens, owner).tolist()

    def encode_packed(self, text: str, add_special_tokens: bool, owner: bytes | None = None) -> "array[int]":
        """In a ChatText, only what the template wrote becomes a control token. `owner` is the token cache's."""
        if isinstance(text, ChatText):
            token_ids = self._chats.encode(text, owner)
        else:
            token_ids = self._cache.encode(self._backend, text, owner)
        if not add_special_tokens:
            return token_ids
        bos = [] if token_ids[:1].tolist() == self._configured_bos else self._configured_bos
        return array("I", bos + self._before) + token_ids + array("I", self._after)

    def encode_all(self, texts: list[str]) -> list[list[int]]:
        """As `encode` without special tokens or the cache, on all cores."""
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [
            self._chats.guard(text, array("I", each.ids), None).tolist() if isinstance(text, ChatText) else each.ids
            for text, each in zip(texts, encodings, strict=True)
        ]

    @cached_property
    def around_text(self) -> tuple[list[int], list[int]]:
        """The special tokens before and after a text to embed."""
        adds_eos = self._config.get("add_eos_token") and self.eos_token_id is not None and not self._after
        return self._configured_bos + self._before, [self.eos_token_id or 0] if adds_eos else self._after

    @cached_property
    def around_pair(self) -> tuple[list[int], list[int], list[int], bool]:
        """The special tokens before, between and after two texts, and whether the second has token type 1."""
        pair = self._backend.encode("a", "a")
        first, second = ([at for at, each in enumerate(pair.sequence_ids) if each == text] for text in (0, 1))
        ids, is_typed = pair.ids, bool(pair.type_ids[second[0]])
        return ids[: first[0]], ids[first[-1] + 1 : second[0]], ids[second[-1] + 1 :], is_typed

    def surely_exceeds(self, text: str, limit: int, owner: bytes | None = None) -> bool:
        """Whether the text has over `limit` tokens, at a cost bounded by `limit`. False may also mean barely over."""
        if len(text) > limit * self.longest_token_length:
            return True
        if len(text) <= _CHUNK_CHARACTERS or len(text.encode()) <= max(limit, min(4 * limit, 2**19)):
            return False  # Cheap enough to encode whole.
        count = 0
        backend, text = self._chats.with_stand_ins(text) if isinstance(text, ChatText) else (self._backend, text)
        for start in range(0, len(text), _CHUNK_CHARACTERS):
            count += len(self._cache.encode(backend, text[start : start + _CHUNK_CHARACTERS], owner)) - _TOKENS_PER_CUT
            if count > limit:
                return True
        return False

    @cached_property
    def definition(self) -> bytes:
        """tokenizer.json, with the tokens that tokenizer_config.json adds."""
        return bytes(self._backend.to_str(), "utf-8")

    def __getstate__(self) -> tuple[bytes, Mapping[str, Any]]:
        return self.definition, self._config

    def __setstate__(self, state: tuple[bytes, Mapping[str, Any]]) -> None:
        self.definition, config = state
        Tokenizer.__init__(self, tokenizers.Tokenizer.from_buffer(self.definition), config)

    def token_bytes(self, token_id: int) -> bytes:
        """What a token adds to the text before it, which may be part of a character."""
        piece = self._bytes.get(token_id)
        if piece is None:
            piece = self._bytes[token_id] = self._spell(token_id)
        return piece

    def first_token_bytes(self, token_id: int) -> bytes:
        """What a token is at the start of a text, where SentencePiece drops the space that it added."""
        piece = self.token_bytes(token_id)
        if self._byte_level or not piece.startswith(b" "):
            return piece
        text: str = self._backend.decode([token_id], skip_special_tokens=False)
        return text.encode()

    def _is_marker(self, token: str) -> bool:
        return token in self.named_tokens.values() or bool(_MARKER.search(token) and not _HTML_TAG.fullmatch(token))

    def _spell(self, token_id: int) -> bytes:
        token = self._backend.id_to_token(token_id)
        if token is None:  # Models pad their vocabulary past the tokenizer's.
            return b""
        if self._byte_level and all(character in BYTE_OF_CHARACTER for character in token):
            return bytes(BYTE_OF_CHARACTER[character] for character in token)
        if fallback := _FALLBACK_BYTE.fullmatch(token):
            return bytes.fromhex(fallback[1])
        # Decoders drop the space that starts a text, so read the token where it follows another.
        once: str = self._backend.decode([token_id], skip_special_tokens=False)
        twice: str = self._backend.decode([token_id, token_id], skip_special_tokens=False)
        return twice[len(once) :].encode()


class _ChatEncoder:
    """Has a second backend over the same vocabulary, which knows each control token only by a secret stand-in."""

    def __init__(
        self, backend: tokenizers.Tokenizer, cache: TokenCache, controls: Mapping[str, int], unknown: str
    ) -> None:
        self._backend, self._cache, self._controls = backend, cache, controls
        self._is_control = np.zeros(max(controls.values(), default=0) + 2, bool)  # The last stands for all higher ids.
        self._is_control[list(controls.values())] = True
        self._guarded = tokenizers.Tokenizer(backend.model)
        self._guarded.normalizer, self._guarded.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        secret = secrets.token_urlsafe(9)
        self._stand_ins = {token: f"{secret}{token_id};" for token, token_id in controls.items()}
        known = {controls[token]: tokenizers.AddedToken(s, normalized=False) for token, s in self._stand_ins.items()}
        for token_id, token in backend.get_added_tokens_decoder().items():
            if stand_in := self._stand_ins.get(token.content):
                strips = {"lstrip": token.lstrip, "rstrip": token.rstrip}
                known[token_id] = tokenizers.AddedToken(stand_in, normalized=False, **strips)
            elif not token.special:
                known[token_id] = token
        self._guarded.add_tokens(list(known.values()))
        self._real_ids = {self._guarded.token_to_id(token.content): token_id for token_id, token in known.items()}
        self._never_text = {token_id: token for token, token_id in controls.items() if token != unknown}

    def encode(self, chat: ChatText, owner: bytes | None) -> "array[int]":
        return self.guard(chat, self._cache.encode(self._backend, chat, owner), owner)

    def guard(self, chat: ChatText, token_ids: "array[int]", owner: bytes | None) -> "array[int]":
        """The chat's plain `token_ids`, unless its text spells a control token."""
        written = [self._controls.get(token) for token in chat.pieces()[1::2]]
        found = np.frombuffer(token_ids, np.uint32)
        if found[self._is_control.take(found, mode="clip")].tolist() == written:
            return token_ids  # As nearly always, and exactly as transformers has it.
        token_ids = array("I")
        for token_id in self._cache.encode(*self.with_stand_ins(chat), owner):
            if token_id in self._real_ids:
                token_ids.append(self._real_ids[token_id])
            elif token_id in self._never_text:  # SentencePiece holds control tokens as pieces, which text can reach.
                tokenize = self._backend.model.tokenize
                token_ids.extend(piece.id for character in self._never_text[token_id] for piece in tokenize(character))
            else:
                token_ids.append(token_id)
        return token_ids

    def with_stand_ins(self, chat: ChatText) -> tuple[tokenizers.Tokenizer, str]:
        """The second backend, and the chat as it reads it."""
        pieces = chat.pieces()
        pieces[1::2] = [self._stand_ins.get(token, token) for token in pieces[1::2]]
        return self._guarded, "".join(pieces)


def _tokens_around_text(backend: tokenizers.Tokenizer) -> tuple[list[int], list[int]]:
    """What tokenizer.json adds before and after a text, such as BOS."""
    encoding = backend.encode("a")
    own = [index for index, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
    return (encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]) if own else (encoding.ids, [])


def read_tokenizer_config(folder: Path) -> dict[str, Any]:
    """tokenizer_config.json, with the older files that transformers reads where it lists no added tokens."""

    def read(name: str) -> dict[str, Any]:
        return read_json_object(folder / name) if (folder / name).exists() else {}

    config = read("tokenizer_config.json")
    if "added_tokens_decoder" not in config:
        config |= read("special_tokens_map.json") | {"added_tokens_file": read("added_tokens.json")}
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
    older = config.get("added_tokens_file") or {}
    new = [token for token in sorted(older, key=lambda token: int(older[token])) if token not in known]
    backend.add_tokens([tokenizers.AddedToken(t, special=t in special, normalized=t not in special) for t in new])
    backend.add_special_tokens([token for token in special if token not in known and token not in older])
