"""`python -m bench.cpu.peer GGUF PORT THREADS FLAGS`: llama.cpp's own server, from the pinned xllamacpp."""

import functools
import json
import signal
import sys
from typing import Any

# By the names of xllamacpp's CommonParams.
Flags = dict[str, Any]


def _serve(gguf: str, port: int, num_threads: int, flags: Flags) -> None:
    import xllamacpp  # here, so that only the server's process loads llama.cpp

    params = xllamacpp.CommonParams()
    params.model.path = gguf
    params.hostnames, params.port = ["127.0.0.1"], port
    params.ui, params.offline = False, True
    params.cpuparams.n_threads = params.cpuparams_batch.n_threads = num_threads
    params.n_parallel = -1  # the default of llama-server's command line: chosen by the server
    for name, value in flags.items():
        *owners, field = name.split(".")
        if name == "speculative.types":
            kinds = xllamacpp.common_speculative_type
            value = [kinds[f"COMMON_SPECULATIVE_TYPE_{kind.upper()}"] for kind in value]
        setattr(functools.reduce(getattr, owners, params), field, value)
    _server = xllamacpp.Server(params)  # it serves for as long as it is referred to
    signal.pause()


if __name__ == "__main__":
    _serve(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), json.loads(sys.argv[4]))
