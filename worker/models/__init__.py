"""Models. A file here only wires layers and names tensors."""
