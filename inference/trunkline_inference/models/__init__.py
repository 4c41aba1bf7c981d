"""Finding, choosing, downloading and loading models."""

import os

# huggingface_hub reads these when it is imported, which every module here does later.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("HF_HUB_VERBOSITY", "error")  # it warns twice of each retry
