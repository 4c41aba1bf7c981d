"""Marks the files that Trunkline puts in the hub's cache, so that `rm` leaves everybody else's alone."""

import contextlib
import hashlib
import os
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

import huggingface_hub

from trunkline_inference.models import hub_cache
from trunkline_inference.models.sources import HubSource
from trunkline_runtime.errors import StartupError

# The marks are in the repository's folder, so that whoever deletes that deletes them.
_MARKS = ".trunkline"


@contextlib.contextmanager
def marking(source: HubSource, names: Collection[str]) -> Iterator[None]:
    """Marks those of the named files that arrive during the block, also if it is interrupted."""
    repo = hub_cache.repo_folder(source)
    before = set(repo.glob("snapshots/**/*"))
    try:
        yield
    finally:
        for file in {hub_cache.snapshot_folder(source) / name for name in names} - before:
            with contextlib.suppress(OSError):  # it has not arrived
                mark = _mark(repo, file)
                mark.parent.mkdir(exist_ok=True)
                mark.touch()


def own_files(source: HubSource, names: Collection[str]) -> list[str]:
    repo, folder = hub_cache.repo_folder(source), hub_cache.snapshot_folder(source)
    return [name for name in names if _mark(repo, folder / name).exists()]


def delete(source: HubSource, names: Collection[str]) -> int:
    """Deletes marked files, but no content that another revision shares. Returns the bytes freed."""
    repo, folder = hub_cache.repo_folder(source), hub_cache.snapshot_folder(source).resolve()
    marks = {folder / name: _mark(repo, folder / name) for name in names}
    cache = huggingface_hub.scan_cache_dir(repo.parent)
    files = [file for each in cache.repos for revision in each.revisions for file in revision.files]
    doomed = [file for file in files if file.file_path in marks]
    if len(doomed) < len(marks):
        raise StartupError(f"{repo} is damaged, so nothing was deleted.")
    (deletion := cache.delete_files(*doomed)).execute()
    for file in doomed:
        marks[file.file_path].unlink()
    if not any(not path.is_dir() for part in ("blobs", "snapshots") for path in (repo / part).rglob("*")):
        shutil.rmtree(repo)
    return deletion.expected_freed_size


def _mark(repo: Path, file: Path) -> Path:
    """The name covers the file's time, so one that another program has fetched anew is no longer marked."""
    identity = f"{file.name} {file.lstat().st_mtime_ns} {file.stat().st_mtime_ns}"
    return repo / _MARKS / hashlib.sha256(os.fsencode(identity)).hexdigest()
