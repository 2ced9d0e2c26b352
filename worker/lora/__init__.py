"""LoRA adapters on a rank: read into host memory, then copied into the slots that steps use."""
