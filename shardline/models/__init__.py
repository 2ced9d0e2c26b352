"""What a model is: its layers, and their tensors, caches and costs. Read from `config.json`, without torch."""
