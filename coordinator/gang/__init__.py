"""The ranks that hold one copy of the model: their processes, their streams and their health."""
