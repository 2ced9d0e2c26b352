"""The embedding look-up, RMSNorm and gated activations."""
