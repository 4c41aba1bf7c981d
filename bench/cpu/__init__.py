"""Trunkline against llama.cpp's own server, on the CPU, with a real model."""
