"""What ids, logs, metrics and traces cost the edge."""
