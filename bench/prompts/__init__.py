"""What a warm turn costs before the model reads it."""
