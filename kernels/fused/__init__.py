"""Triton versions of the ops. Each takes a Launcher, then the arguments of its reference."""
