"""RoPE and paged attention."""
