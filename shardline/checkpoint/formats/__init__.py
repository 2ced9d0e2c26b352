"""Weight formats: the half that needs no torch."""
