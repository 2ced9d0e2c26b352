"""The row table."""
