"""What reading a long call costs."""
