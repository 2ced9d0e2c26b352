"""Shardline: a distributed LLM inference cluster."""
