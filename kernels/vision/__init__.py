"""The ops of images: the tower's RoPE, and Gemma's attention in both directions. A tower attends as encoders do."""

from shardline.kernels.dispatch import first_over_limit, triton_op

ROTATE_PATCHES = triton_op("vision.rope", "rotate_patches")
ATTEND_WITHIN_IMAGES = triton_op(
    "vision.within_images", "attend_within_images", lambda width: first_over_limit(head_dim=(width, 512))
)
OPS = (ROTATE_PATCHES, ATTEND_WITHIN_IMAGES)
