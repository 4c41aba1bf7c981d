"""The Hugging Face hub: lists and downloads a model's files, and asks nothing once they are in its cache."""

import contextlib
import glob
import hashlib
import logging
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

import httpx2
import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils.tqdm import disable_progress_bars

from trunkline_inference.models import hub_cache, own_downloads
from trunkline_inference.models.formats import is_projector, select_files, with_projector
from trunkline_inference.models.sizes import format_size
from trunkline_inference.models.sources import HubSource
from trunkline_runtime.errors import StartupError
from trunkline_runtime.locks import open_lock, try_lock, wait_for_lock

_LARGE_FILE_BYTES = 20_000_000

logger = logging.getLogger(__name__)


def list_files(source: HubSource) -> dict[str, int]:
    """The files that loading needs, with their sizes in bytes."""
    with _clear_errors():
        if files := _cached_files(source):
            return files
        try:
            # With no network this fails at once, where the listing would retry for half a minute.
            commit = huggingface_hub.model_info(source.repo, revision=source.revision).sha
        except (OSError, httpx2.HTTPError):
            if files := hub_cache.whole_model(source, may_guess=True):
                return files
            raise
        tree = huggingface_hub.list_repo_tree(source.repo, revision=commit, recursive=True)
        return _select(source, {e.path: e.size for e in tree if isinstance(e, huggingface_hub.RepoFile)})


def downloaded_files(source: HubSource) -> dict[str, int] | None:
    """The model's files with their sizes, or None unless the cache holds all of them."""
    with _clear_errors():
        return _cached_files(source) or hub_cache.whole_model(source, may_guess=True)


def cached_models() -> Iterator[tuple[HubSource, dict[str, int]]]:
    """The models that are completely downloaded, with their files."""
    for source in hub_cache.cached_sources():
        with contextlib.suppress(OSError, ValueError):
            if files := _cached_files(source):
                yield source, files


def missing_bytes(source: HubSource, files: Mapping[str, int]) -> int:
    return sum(size for name, size in files.items() if _cached(source, name) is None)


def download_small(source: HubSource, name: str) -> Path:
    """Gets one small file, with no progress bar."""
    with _clear_errors():
        if path := _cached(source, name):
            return Path(path)
        with _alone(source), own_downloads.marking(source, [name]), disable_progress_bars():
            return Path(
                _cached(source, name)
                or huggingface_hub.hf_hub_download(source.repo, name, revision=source.revision)
            )


def download(source: HubSource, files: Mapping[str, int]) -> Path:
    """Downloads the files that are missing, and returns the hub cache's folder that holds them."""
    # Take the lock even if the files seem complete: another download may still lack an optional one.
    with _clear_errors(), _alone(source), own_downloads.marking(source, files):
        if all(_cached(source, name) for name in files):
            return hub_cache.snapshot_folder(source)
        _check_space(missing_bytes(source, files))
        # Large files come one by one on this thread: a snapshot's threads would not stop for Ctrl-C.
        # A projector comes first, since a model that is whole without it would pass for a text model.
        for name, size in sorted(files.items(), key=lambda file: not is_projector(file[0])):
            if size >= _LARGE_FILE_BYTES and not _cached(source, name):
                huggingface_hub.hf_hub_download(source.repo, name, revision=source.revision)
        # This also caches the repository's listing, which lets the next start do without the network.
        with disable_progress_bars():
            folder = huggingface_hub.snapshot_download(
                source.repo,
                revision=source.revision,
                allow_patterns=[glob.escape(name) for name in files],
            )
    return Path(folder)


@contextlib.contextmanager
def _alone(source: HubSource) -> Iterator[None]:
    """Holds a model's download lock, so that one process downloads it and the others wait."""
    name = hashlib.sha256(str(source).encode()).hexdigest()
    with contextlib.ExitStack() as stack:
        # A cache that cannot be written still serves what it holds.
        with contextlib.suppress(OSError):
            lock = stack.enter_context(open_lock(Path(constants.HF_HUB_CACHE, ".locks", "trunkline", name)))
            if not try_lock(lock):
                logger.info("Waiting for another process, which is downloading %s.", source)
                wait_for_lock(lock)
        yield


def _cached_files(source: HubSource) -> dict[str, int] | None:
    return _listed_files(source) or hub_cache.whole_model(source)


def _listed_files(source: HubSource) -> dict[str, int] | None:
    """The model's files by the cached listing, if all are here. Other programs keep no such listing."""
    try:
        tree = huggingface_hub.get_cached_repo_tree(source.repo, revision=source.revision)
        files = _select(source, {file.path: file.size for file in tree})
    except (errors.CachedRepoTreeNotFoundError, StartupError):
        return None
    return None if missing_bytes(source, files) else files


def _select(source: HubSource, sizes: Mapping[str, int]) -> dict[str, int]:
    names = with_projector(
        select_files(sizes, source.quantization), sizes, source.projector, is_repository=True
    )
    return {name: sizes[name] for name in names}


def _cached(source: HubSource, name: str) -> str | None:
    path = huggingface_hub.try_to_load_from_cache(source.repo, name, revision=source.revision)
    return path if isinstance(path, str) else None


def _check_space(needed: int) -> None:
    cache = Path(constants.HF_HUB_CACHE)
    cache.mkdir(parents=True, exist_ok=True)
    free = shutil.disk_usage(cache).free
    if needed > free:
        raise StartupError(
            f"The download needs {format_size(needed)}, and the disk of {cache} has {format_size(free)} "
            "free. Make room, or set HF_HOME to a folder on another disk."
        )


@contextlib.contextmanager
def _clear_errors() -> Iterator[None]:
    try:
        yield
    except (OSError, httpx2.HTTPError, errors.HFValidationError, errors.XetDownloadError) as error:
        # The library reports whatever stopped a download as a file that is absent from the cache.
        wrapped = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else None
        raise StartupError(_explain(wrapped or error)) from error


def _explain(error: BaseException) -> str:
    match error:
        case errors.GatedRepoError():
            return "The hub gates it. Accept its terms on its page, and set HF_TOKEN to your access token."
        case errors.RepositoryNotFoundError():
            return "The hub has no such repository, or it is private. Check the name, or set HF_TOKEN."
        case errors.RevisionNotFoundError():
            return "The repository has no such branch."
        case errors.HfHubHTTPError(response=response):
            reason = f": {error.server_message}" if error.server_message else ""
            return (
                f"The hub refused the download with HTTP {response.status_code}{reason.rstrip('.')}. "
                "Name another model, or a local file or folder."
            )
        case errors.OfflineModeIsEnabled():
            return "It is not downloaded yet, and HF_HUB_OFFLINE is set."
        case httpx2.HTTPError():
            return f"The connection to {constants.ENDPOINT} failed: {error}"
        case OSError(strerror=str(reason)):
            return f"Cannot write to {constants.HF_HUB_CACHE}: {reason}. HF_HOME names another folder."
    return f"The download failed: {error}"
