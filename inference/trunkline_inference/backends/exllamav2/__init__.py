"""EXL2, GPTQ and FP16 models on an NVIDIA GPU: ExLlamaV2's quantized kernels under our own layer loop.

Importing this package, `support`, `prerequisites` or `extension` loads no torch.
"""
