"""What separate processes agree on besides the protos."""
