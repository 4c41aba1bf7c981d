"""Finding, choosing, downloading and loading models."""
