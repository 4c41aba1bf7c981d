"""The real worker with the soak's model, a small cache and a short queue: FOLDER ADDRESS PLACES.

It counts the cache's pages as it runs, and adds each count to FOLDER/audits. It hangs once for each file
`NAME.hung engine` or `NAME.hung load` that appears beside its socket.
"""

import ctypes
import functools
import json
import os
import sys
import time
from pathlib import Path

import uvloop

from tests.soak import story
from tests.support.fake_backends import PagedBackend
from tests.support.scripted_model import scripted_model, template_source
from trunkline_inference.core import token_cache
from trunkline_inference.prompt import dates, encoder
from trunkline_inference.scheduler.scheduler import Scheduler
from trunkline_inference.server import scheduler_thread
from trunkline_inference.server.grpc_service import serve
from trunkline_runtime import prefix_memo
from trunkline_runtime.config import load_config
from trunkline_runtime.logs import configure_logging
from trunkline_runtime.watchdog import heartbeats

PASS_SECONDS = 0.02
AUDIT_STEPS = 25
# Less than a full queue of conversations needs, so that turns wait and are preempted.
TOKENS_PER_PLACE = 300


def hang_if_asked(kind):
    request = Path(f"{sys.argv[2].removeprefix('unix:')}.{kind}")
    if request.exists():
        request.unlink()
        # About every other hang keeps the GIL.
        library = ctypes.PyDLL(None) if os.getpid() % 2 else ctypes.CDLL(None)
        while True:
            library.pause()


class PacedBackend(PagedBackend):
    def forward(self, spans):
        hang_if_asked("hung engine")
        time.sleep(PASS_SECONDS)
        self.passes.clear()
        super().forward(spans)


def audit(scheduler, backend):
    """What the backend holds that the scheduler has no use for."""
    cache = scheduler.cache
    known = {
        page for entry in (*cache.busy, *cache.idle) for page in backend.table.reserved_pages(entry.slot)
    }
    is_prefilling_idly = any(entry.outlook.is_forecast for entry in cache.busy)
    return {
        "pages": backend.num_pages - backend.table.num_free_pages - len(known),
        "busy slots": len(cache.busy) - scheduler.num_running - is_prefilling_idly,
        "parked slots": len(backend._swapped) - len(cache.swapped_bytes),
    }


def shrink_memos():
    """At their real sizes they would still be filling after ten minutes, which looks just like a leak."""
    limits = [(token_cache, "MAX_CACHED_TOKENS"), (encoder, "MAX_CACHED_TOKENS")]
    for module, name in [*limits, (prefix_memo, "_MAX_LENGTH"), (dates, "_MAX_CONVERSATIONS")]:
        setattr(module, name, getattr(module, name) // 100)


def main(folder, address, places):
    configure_logging("inference")
    settings = load_config(folder / "trunkline.toml").services
    heartbeats.start("worker", settings)
    with heartbeats.loading(settings):
        hang_if_asked("hung load")
    shrink_memos()
    capacity = max(TOKENS_PER_PLACE * places, 2048)
    model = scripted_model(
        functools.lru_cache(256)(story.reply),
        template_source("json_calls"),
        backend=PacedBackend,
        context=2048,
        capacity=capacity,
        max_batch_tokens=2048,
        max_logits=64,
        row_seconds=1e-5,
    )

    class AuditedScheduler(Scheduler):
        num_steps = 0

        def step(self):
            changed = super().step()
            self.num_steps += 1
            if self.num_steps % AUDIT_STEPS == 0 or not self.has_work:
                with (folder / "audits").open("a") as audits:
                    audits.write(json.dumps(audit(self, model.backend)) + "\n")
            return changed

    scheduler_thread.Scheduler = AuditedScheduler
    limits = scheduler_thread.WorkerLimits(max_requests=places, max_swapped_bytes=capacity)
    uvloop.run(serve(model, story.MODEL, address, folder, limits, settings))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
