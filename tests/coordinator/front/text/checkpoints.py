"""Tokenizers for the tests: a real byte-level one, and a small one in SentencePiece's style."""

import json
from functools import cache
from pathlib import Path

import tokenizers
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from tokenizers import decoders, models, normalizers, processors

from shardline.coordinator.front.text.tokenizer import Tokenizer

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
# This copy of its template fails on any earlier tool call, in transformers too.
REFUSE_CALLS = ("Kimi-K2-Instruct",)


@cache
def smollm_folder() -> Path:
    for name in ("config.json", "generation_config.json", "tokenizer_config.json", "tokenizer.json"):
        path = try_to_load_from_cache(SMOLLM, name)
        if not isinstance(path, str):
            path = hf_hub_download(SMOLLM, name)
    return Path(path).parent


@cache
def smollm_tokenizer() -> Tokenizer:
    return Tokenizer.load(smollm_folder())


def reference_tokenizer(folder: Path):
    """transformers' reading of the folder's files."""
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast.from_pretrained(folder)


def write_piece_tokenizer(folder: Path, adds_bos: bool = True, **config) -> Path:
    """Like Llama 2's: spaces are U+2581, and other characters fall back to their bytes."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *"abcd", "▁a", "ab"]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(models.BPE(vocab, [("▁", "a"), ("a", "b")], unk_token="<unk>", byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    backend.add_special_tokens(pieces[:3])
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    backend.enable_truncation(4)
    backend.enable_padding(length=64, pad_token="<unk>")
    backend.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<unk>", **config}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder
