"""Embeddings, reranking and scores: the requests of models that generate nothing."""
