"""What the router does for the cache and the load, and what it costs."""
