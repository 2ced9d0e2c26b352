"""Deciding what each step computes. Plain Python with no I/O: requests and results in, steps out."""
