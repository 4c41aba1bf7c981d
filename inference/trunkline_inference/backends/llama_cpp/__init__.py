"""llama.cpp as an engine: GGUF models on the CPU, or on Metal."""
