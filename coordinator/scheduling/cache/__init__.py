"""The cache groups of one pool: which blocks a request holds, and which it can find in the prefix cache."""
