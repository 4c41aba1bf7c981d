"""The HTTP edge: client APIs in, one conversation type out."""
