"""MLA and DSA."""
