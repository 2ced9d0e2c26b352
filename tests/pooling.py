"""Pooling models for tests: two released ones, and small random ones that transformers saves."""

import json
import shutil
from functools import cache
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification

from shardline.checkpoint import hub
from tests.checkpoints import edit_tensors, randomise, save_random_checkpoint

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "How many people live in Berlin?"
DOCUMENTS = [
    "Berlin is well known for its museums.",
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometres.",
    "Ünïcödé, 北京 and an emoji 🙂 [SEP] <pad>",
    " ".join(f"sentence number {n} is about cats." for n in range(12)),
]
LONG_TEXT = " ".join(f"The population of town {n} is growing." for n in range(150))
VLLM_RERANKER = {
    "architectures": ["Qwen3ForSequenceClassification"],
    "classifier_from_token": ["no", "yes"],
    "is_original_qwen3_reranker": True,
}
_ENCODER_SHAPE = {
    "num_hidden_layers": 2,
    "hidden_size": 48,
    "intermediate_size": 100,
    "num_attention_heads": 2,
    "max_position_embeddings": 130,
    "initializer_range": 0.2,
}


@cache
def released(name: str, weights: bool = True) -> Path:
    source = hub.locate(name)
    source.download(weights=weights, tokenizer=True)
    return source.folder


def save_encoder(folder: Path, model_type: str, labels: int = 0, tokenizer: bool = True) -> Path:
    """A BERT has a released tokenizer. So has a RoBERTa, which gets the special tokens of its own kind."""
    shape = _ENCODER_SHAPE | {"vocab_size": 30522, "num_labels": labels or 2}
    if model_type != "bert":
        shape |= {"pad_token_id": 1, "type_vocab_size": 1}
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        kind = AutoModelForSequenceClassification if labels else AutoModel
        randomise(kind.from_config(AutoConfig.for_model(model_type, **shape))).save_pretrained(folder)
    if not tokenizer:
        return folder
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(released(RERANKER, weights=False) / name, folder / name)
    if model_type != "bert":
        processor = {"type": "RobertaProcessing", "sep": ["[SEP]", 102], "cls": ["[CLS]", 101]}
        _edit(folder / "tokenizer.json", post_processor=processor | {"trim_offsets": True, "add_prefix_space": False})
        _edit(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    return folder


def add_modules(folder: Path, mode: str, normalises: bool = True, **inputs) -> Path:
    """As sentence-transformers 2 to 5 wrote them. `mode` is the end of a switch's name."""
    kinds = ["Transformer", "Pooling", *["Normalize"] * normalises]
    listed = [
        {"idx": n, "name": str(n), "path": f"{n}_{kind}" * bool(n), "type": f"sentence_transformers.models.{kind}"}
        for n, kind in enumerate(kinds)
    ]
    hidden = json.loads((folder / "config.json").read_text())["hidden_size"]
    pooling = {"word_embedding_dimension": hidden, "pooling_mode_mean_tokens": False, f"pooling_mode_{mode}": True}
    (folder / "1_Pooling").mkdir(exist_ok=True)
    files = {"modules.json": listed, "1_Pooling/config.json": pooling, "sentence_bert_config.json": inputs}
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def save_qwen_embedding(folder: Path) -> Path:
    """As Qwen3-Embedding is released: no head, no `model.`, and a tokenizer that appends <|endoftext|>."""
    save_random_checkpoint(folder, "qwen3", tokenizer=True, tie_word_embeddings=True)
    edit_tensors(folder, lambda found: found.update({name[6:]: found.pop(name) for name in list(found)}))
    text, end = {"Sequence": {"id": "A", "type_id": 0}}, {"SpecialToken": {"id": "<|endoftext|>", "type_id": 0}}
    processor = {
        "type": "TemplateProcessing",
        "single": [text, end],
        "pair": [text, {"Sequence": {"id": "B", "type_id": 0}}, end],
        "special_tokens": {"<|endoftext|>": {"id": "<|endoftext|>", "ids": [0], "tokens": ["<|endoftext|>"]}},
    }
    _edit(folder / "tokenizer.json", post_processor=processor)
    _edit(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast", chat_template=None)
    return add_modules(folder, "lasttoken")


def qwen_prompt(query: str, document: str, instruction: str | None = None) -> str:
    """As the model's card gives it."""
    instruction = instruction or "Given a web search query, retrieve relevant passages that answer the query"
    return (
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
        'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
        f"<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {document}<|im_end|>\n"
        "<|im_start|>assistant\n<think>\n\n</think>\n\n"
    )


def reference_embeddings(folder: Path, texts: list[str], **options) -> torch.Tensor:
    from sentence_transformers import SentenceTransformer  # Slow to import.

    return SentenceTransformer(str(folder), device="cpu").encode(texts, convert_to_tensor=True, **options)


def reference_scores(folder: Path, query: str, documents: list[str], **options) -> torch.Tensor:
    from sentence_transformers import CrossEncoder

    pairs = [(query, document) for document in documents]
    return CrossEncoder(str(folder), device="cpu", **options).predict(pairs, convert_to_tensor=True)


def assert_near(actual, expected, tolerance: float = 1e-4) -> None:
    torch.testing.assert_close(torch.as_tensor(actual).float(), torch.as_tensor(expected), rtol=0, atol=tolerance)


def _edit(path: Path, **changes) -> None:
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
