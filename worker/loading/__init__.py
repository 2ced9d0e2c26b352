"""From the tensors of a checkpoint, or from noise, to a rank's parameters."""
