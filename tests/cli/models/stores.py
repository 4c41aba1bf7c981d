"""Puts models where Ollama and LM Studio keep theirs."""

import hashlib
import json

LAYER = "application/vnd.ollama.image."


def add_blob(store, content):
    digest = hashlib.sha256(content).hexdigest()
    (store / "blobs").mkdir(parents=True, exist_ok=True)
    (store / f"blobs/sha256-{digest}").write_bytes(content)
    return f"sha256:{digest}"


def manifest(store, **layers):
    """A manifest with the fields that Ollama 0.24 writes. `layers` has each one's bytes."""
    return {
        "schemaVersion": 2,
        "mediaType": "application/vnd.docker.distribution.manifest.v2+json",
        "layers": [
            {"mediaType": LAYER + kind, "digest": add_blob(store, content), "size": len(content)}
            for kind, content in layers.items()
        ],
    }


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return path


def add_to_ollama(store, name, **layers):
    return write(
        store / "manifests/registry.ollama.ai/library" / name.replace(":", "/"), manifest(store, **layers)
    )
