"""The bookkeeping of speculative decoding."""

from shardline.kernels.dispatch import triton_op

_NAMES = ("prepare_verification", "take_last_drawn", "append_draft", "mask_drafts", "unmask_drafts", "look_up_drafts")
OPS = (*(triton_op("drafts.verify", name) for name in _NAMES), triton_op("drafts.suffix", "look_up_suffixes"))
