"""What a model would get from some GPUs, by arithmetic on config.json. No torch, and no weights."""
