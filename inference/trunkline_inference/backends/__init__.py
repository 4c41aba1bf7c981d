"""The engines. Each implements `trunkline_inference.backend.Backend`."""
