"""Finding, choosing, downloading and loading models."""

import os

# huggingface_hub reads this when it is imported, which every module here does later.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
