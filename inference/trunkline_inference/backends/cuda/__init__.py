"""What both ExLlama engines share: the GPUs, paging, parking, sampling and the build of an extension.

Importing this package, `extension`, `prerequisites` or `sizing` loads no torch.
"""
