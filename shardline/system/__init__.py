"""The host: processes, ports, files, keys, logs and GPUs."""
