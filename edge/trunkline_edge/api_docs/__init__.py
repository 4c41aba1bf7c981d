"""`/openapi.json`, and the interactive page at `/docs`."""
