"""What a server is asked to do: its settings, and the defaults that depend on the model or the device."""
