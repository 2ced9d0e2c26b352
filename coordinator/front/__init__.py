"""The HTTP and gRPC APIs, and the one path from a request to its reply that they share."""
