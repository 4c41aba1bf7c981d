"""A stretch of agent work with pauses, against llama.cpp's server: how long the user waits, and why."""
