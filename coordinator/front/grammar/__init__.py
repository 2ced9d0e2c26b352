"""Structured output: building and checking llguidance grammars."""
