"""The coordinator: front doors, text in and out, scheduling and the gang. Never imports torch."""
