import atexit
import os
import shutil
import tempfile

from hypothesis import settings

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["TRUNKLINE_EXLLAMA_RELEASES"] = ""  # no test asks the real one
# The llama.cpp engine sets this too, but here torch may load OpenMP first.
os.environ.setdefault("GOMP_SPINCOUNT", "1000")
# No test reads the user's own configuration, or meets the servers and models that they run.
os.environ["XDG_CONFIG_HOME"] = os.environ["XDG_STATE_HOME"] = tempfile.mkdtemp(prefix="xdg-")
os.environ["OLLAMA_MODELS"] = os.environ["LMSTUDIO_HOME"] = os.environ["XDG_CONFIG_HOME"]
atexit.register(shutil.rmtree, os.environ["XDG_CONFIG_HOME"], ignore_errors=True)

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=100)
settings.load_profile("seeded")
