"""The embedding look-up, RMSNorm, gated activations and logit soft-capping."""

from shardline.kernels.dispatch import first_over_limit, triton_op


def over_norm_limit(hidden: int) -> str | None:
    """One Triton program normalises a whole token."""
    return first_over_limit(hidden_size=(hidden, 32768))


EMBED = triton_op("elementwise.embedding", "embed")
ADD_RMS_NORM = triton_op("elementwise.rms_norm", "add_rms_norm", over_norm_limit)
SANDWICH_NORM = triton_op("elementwise.sandwich_norm", "sandwich_norm", over_norm_limit)
SOFT_CAP = triton_op("elementwise.activation", "soft_cap")
