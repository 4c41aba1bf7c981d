"""The real worker with a scripted model: `python -m tests.end_to_end.scripted_worker FOLDER TEMPLATE`.

Turn n of a conversation is entry n of FOLDER/script.json. Each prompt is added to FOLDER/prompts.jsonl.
"""

import asyncio
import functools
import json
import sys
from pathlib import Path

from tests.support.scripted_model import HEADER, scripted_model, template_source
from trunkline_inference.service import serve


def main(folder, template):
    @functools.lru_cache(1)
    def choose(prompt):
        with (folder / "prompts.jsonl").open("a") as prompts:
            print(json.dumps(prompt), file=prompts)
        return json.loads((folder / "script.json").read_text())[prompt.count(HEADER) - 1]

    model = scripted_model(choose, template_source(template), context=32768, max_rows=2048)
    asyncio.run(serve(model, "scripted", f"unix:{folder}/worker", folder))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
