"""ExLlamaV2's CUDA extension. Run as a module, this builds it for TORCH_CUDA_ARCH_LIST."""

from pathlib import Path

from trunkline_inference.backends.cuda.extension import Extension, nvcc_version, package_folders


def _compile(directory: Path) -> None:
    from torch.utils import cpp_extension

    sources = package_folders(EXTENSION.package)[0] / EXTENSION.name
    # From 13.3, nvcc rejects torch's headers as C++17.
    standard = ["-std=c++20"] if (nvcc_version() or (0, 0)) >= (13, 3) else []
    cpp_extension.load(
        EXTENSION.name,
        sorted(str(path) for path in sources.rglob("*") if path.suffix in (".cpp", ".cu")),
        extra_cflags=["-Ofast"],
        extra_cuda_cflags=["-O3", *standard],
        extra_include_paths=[str(sources)],
        build_directory=str(directory),
        is_python_module=False,
    )


EXTENSION = Extension("ExLlamaV2", _compile)

if __name__ == "__main__":
    EXTENSION.main()
