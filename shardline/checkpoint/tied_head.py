"""Whether a checkpoint with `tie_word_embeddings` stores a head of its own, as a merged fine-tune may."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardline.checkpoint.headers import StoredTensor

_DTYPES = {"BF16": "u2", "F16": "f2", "F32": "f4", "F64": "f8"}
_CHUNK = 2**18  # Values. They stay in the CPU's cache.


def head_differs(
    stored: Mapping[str, StoredTensor], embedding_name: str, head_name: str, rows: range | None = None
) -> bool:
    """As in transformers, one that differs from the embedding is used. A rank compares only the `rows` it holds."""
    if head_name not in stored or embedding_name not in stored:
        return False
    head, embedding = stored[head_name], stored[embedding_name]
    if head.shape != embedding.shape or len(head.shape) != 2 or not {head.dtype, embedding.dtype} <= _DTYPES.keys():
        return True
    held = slice(None) if rows is None else slice(rows.start, rows.stop)
    ours, theirs = (_mapped(tensor)[held].reshape(-1) for tensor in (head, embedding))
    for start in range(0, len(ours), _CHUNK):
        one, other = ours[start : start + _CHUNK], theirs[start : start + _CHUNK]
        if head.dtype == embedding.dtype:
            if one.tobytes() != other.tobytes():
                return True
        elif not np.array_equal(_as_floats(one), _as_floats(other)):
            return True
    return False


def _mapped(tensor: StoredTensor) -> NDArray[Any]:
    return np.asarray(np.memmap(tensor.file, _DTYPES[tensor.dtype], "r", tensor.span.start, tensor.shape))


def _as_floats(values: NDArray[Any]) -> NDArray[Any]:
    return (values.astype(np.uint32) << 16).view(np.float32) if values.dtype == np.uint16 else values
