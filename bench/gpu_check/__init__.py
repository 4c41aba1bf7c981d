"""What scripts/gpu-check runs. docs/gpu.md describes it."""
