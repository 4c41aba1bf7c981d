"""Times embeddings and keystrokes' completions, side by side with llama.cpp's server."""
