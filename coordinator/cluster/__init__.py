"""The ranks that hold one copy of the model: how they join, form a gang, are watched, and are formed again."""
