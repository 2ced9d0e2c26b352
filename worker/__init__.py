"""A worker: one rank of a gang, holding one shard of the model."""
