"""Replays recorded agent runs. Each engine does all its work, and is made to accept the recorded tokens."""
