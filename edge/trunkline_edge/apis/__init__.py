"""One package for each client API: a decoder to the conversation type, and an encoder from turn events."""
