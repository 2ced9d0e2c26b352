"""What a checkpoint holds: finding its files, and reading its config, headers and weight formats. No torch."""
