"""`scripts/bench NAME`: runs one benchmark, and prints its figures as JSON."""

import argparse
import importlib
import json
import os
import sys
from pathlib import Path

from trunkline_runtime.errors import TrunklineError

# Each package has a module `command`, with `add_arguments(parser)` and `run(arguments)`.
BENCHMARKS = {
    "broker": "what the toolbroker adds to an MCP call",
    "prompts": "rendering a warm turn under each template, against plain jinja2",
    "parsing": "parsing a long tool call in each syntax",
    "cpu": "tool calls and plain text with a real model, against llama.cpp's server",
    "editors": "embeddings and keystrokes' completions, against llama.cpp's server",
    "workday": "how long a user waits in a stretch of agent work, against llama.cpp's server",
    "accuracy": "how often trained models call tools rightly, against llama.cpp's server",
    "gateway": "edge and worker overhead per request and per token, against LiteLLM and SMG",
    "limits": "how long the costliest requests within the limits stall another stream",
    "routing": "cache hits and balance against round robin, and where one edge runs out",
    "drafts": "what speculative decoding gains on recorded runs, by the cost of a draft token",
    "host": "the scheduler's CPU time a token: masks, drafts, parsing and sampling",
    "replay": "recorded agent runs, against a stock ExLlama or counting passes",
}


def main() -> None:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    parser = argparse.ArgumentParser(prog="scripts/bench")
    names = parser.add_subparsers(dest="name", required=True)
    for name, summary in BENCHMARKS.items():
        options = names.add_parser(name, help=summary, description=summary)
        options.add_argument("--json", metavar="FILE", type=Path, help="also write the figures here")
        if name in sys.argv[1:2]:
            command = importlib.import_module(f"bench.{name}.command")
            command.add_arguments(options)
    arguments = parser.parse_args()
    try:
        figures = json.dumps(command.run(arguments), indent=2)
    except TrunklineError as error:
        sys.exit(f"bench: {error}")
    print(figures)
    if arguments.json:
        arguments.json.write_text(figures + "\n")


if __name__ == "__main__":
    main()
