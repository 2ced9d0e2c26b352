"""Tensor-parallel layers, built from what shardline/models declares.

A sublayer's output is this rank's partial sum. The next sublayer completes it, so that the all-reduce, the residual
add and the norm can be one kernel.
"""
