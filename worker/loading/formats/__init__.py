"""Weight formats: the half that fills a matrix on the device."""
