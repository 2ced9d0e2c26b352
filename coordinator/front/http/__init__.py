"""The HTTP server, and its routes for operators."""
