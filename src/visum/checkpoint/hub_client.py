"""The calls to huggingface_hub, with their failures put into words. Slow to import."""

import errno
import glob
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status, logging  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import tqdm

from visum.checkpoint.hub_cache import Snapshot, cache_folder
from visum.errors import ModelError

_FIRST_ANSWER_SECONDS = 30
_WRITE_FAILURES = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS)
_LOG_IN = "run `hf auth login` or set HF_TOKEN"
_KEPT = "finished files are kept"


class UnreachableError(ModelError):
    """The hub gave no answer, or none for now."""


class _NoBar(tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": True})  # type: ignore[no-untyped-call]


def find_cached(repo: str, revision: str) -> Snapshot | None:
    cache = cache_folder()
    try:
        folder = huggingface_hub.snapshot_download(
            repo, revision=revision, cache_dir=cache, local_files_only=True, allow_patterns=[]
        )
    except (errors.LocalEntryNotFoundError, errors.HFValidationError):
        return None
    try:
        files = huggingface_hub.get_cached_repo_tree(repo, revision=revision, cache_dir=cache)
    except errors.CachedRepoTreeNotFoundError:
        return Snapshot(Path(folder), None)
    return Snapshot(Path(folder), sorted(file.path for file in files))


def known_absent(repo: str, revision: str, name: str) -> bool:
    """Whether the cache remembers that the repository has no such file, as it does once transformers has asked."""
    found = huggingface_hub.try_to_load_from_cache(repo, name, cache_dir=cache_folder(), revision=revision)
    return found is huggingface_hub._CACHED_NO_EXIST  # public, for all its underscore


class Commit:
    """The commit that a revision names on the hub now, with the size of each of its `files`."""

    def __init__(self, repo: str, revision: str, progress: bool) -> None:
        self.repo, self._revision, self._progress = repo, revision, progress
        with self._calling():
            # This call fails at once when there is no network, where the listing would retry for over 20 s.
            named = None if revision == "main" else revision
            self._sha = huggingface_hub.model_info(repo, revision=named, timeout=_FIRST_ANSWER_SECONDS).sha or revision
            tree = huggingface_hub.list_repo_tree(repo, recursive=True, revision=self._sha)
            self.files = {entry.path: entry.size for entry in tree if isinstance(entry, huggingface_hub.RepoFile)}

    def download(self, names: list[str]) -> Path:
        """Fetch those of the files that the cache lacks, and return the snapshot's folder."""
        folder = self._snapshot(self._sha, names, self._progress)
        if missing := [name for name in names if not (folder / name).is_file()]:
            raise UnreachableError(f"{self.repo}: the hub did not send {missing[0]}. Run again: {_KEPT}.")
        return folder

    def adopt(self) -> None:
        """Make this the commit that the revision means in the cache. Until now, an earlier one stays usable."""
        self._snapshot(self._revision, [], progress=False)

    def read(self, name: str, start: int, end: int) -> bytes:
        """A stretch of a file, past the cache."""
        url = huggingface_hub.hf_hub_url(self.repo, name, revision=self._sha)
        headers = build_hf_headers() | {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        data = bytearray()
        with (
            self._calling(),
            get_session().stream("GET", url, headers=headers, timeout=_FIRST_ANSWER_SECONDS) as response,
        ):
            hf_raise_for_status(response)
            first = start if response.status_code == 206 else 0  # a mirror may ignore the range
            for chunk in response.iter_bytes():
                data += chunk
                if first + len(data) >= end:
                    return bytes(data[start - first : end - first])
        raise UnreachableError(f"{self.repo}: the hub sent only a part of {name}. Run again: {_KEPT}.")

    def _snapshot(self, revision: str, names: list[str], progress: bool) -> Path:
        with self._calling():
            folder = huggingface_hub.snapshot_download(
                self.repo,
                revision=revision,
                allow_patterns=[glob.escape(name) for name in names],
                cache_dir=cache_folder(),
                tqdm_class=None if progress else _NoBar,
            )
        return Path(folder)

    @contextmanager
    def _calling(self) -> Iterator[None]:
        verbosity = logging.get_verbosity()
        if not self._progress:  # whoever watches a bar is also told of retries, and of waits for a rate limit
            logging.set_verbosity_error()  # type: ignore[no-untyped-call]
        try:
            yield
        except MemoryError:
            raise
        except Exception as error:  # the hub's, its HTTP library's and Xet's errors have no other base in common
            raise _explain(self.repo, self._revision, error) from error
        finally:
            logging.set_verbosity(verbosity)


def _explain(repo: str, revision: str, error: BaseException) -> ModelError:
    if isinstance(error, errors.LocalEntryNotFoundError):  # the library looked in the cache after the real failure
        error = error.__cause__ or error
    cause = " ".join(str(error).split())[:300] or type(error).__name__
    # Xet is native code, and its failures come as text.
    xet = isinstance(error, RuntimeError | errors.XetDownloadError)
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
    else:
        status = 429 if xet and re.search(r"\b429\b", str(error)) else 0
    if isinstance(error, errors.GatedRepoError):
        return ModelError(
            f"{repo}: the repository is gated. Accept its terms at https://huggingface.co/{repo}, then {_LOG_IN}."
        )
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return ModelError(
            f"{repo}: no such folder, and no such repository on the hub. Check the name; "
            f"for a private repository, {_LOG_IN}."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return ModelError(f"{repo}: the repository has no branch, tag or commit {revision}. Check what follows the @.")
    if isinstance(error, errors.OfflineModeIsEnabled):
        return UnreachableError(
            f"{repo}: HF_HUB_OFFLINE forbids a download into the cache ({cache_folder()}). "
            "Unset it, or name a local copy."
        )
    for code in _WRITE_FAILURES:
        if (isinstance(error, OSError) and error.errno == code) or f"(os error {code})" in str(error):
            return ModelError(
                f"{repo}: cannot write to {cache_folder()} ({os.strerror(code)}). "
                "Set HF_HUB_CACHE to a writable folder with room."
            )
    if status == 429:
        return UnreachableError(
            f"{repo}: the hub is limiting the rate of requests (HTTP 429). Wait a few minutes and run again: {_KEPT}. "
            f"For a higher limit, {_LOG_IN}."
        )
    if status in (401, 403):
        return UnreachableError(f"{repo}: the hub refused access ({cause}). Check any proxy, and {_LOG_IN}.")
    if status == 404:  # a mirror does not say which part of the address is unknown
        return UnreachableError(f"{repo}@{revision}: the hub answered HTTP 404. Check the name and the revision.")
    if status:
        return UnreachableError(f"{repo}: the hub answered HTTP {status} ({cause}). Run again later: {_KEPT}.")
    if xet:
        return UnreachableError(
            f"{repo}: the download failed ({cause}). Run again: {_KEPT}. If it fails again, set "
            "HF_HUB_DISABLE_XET=1 to download over plain HTTP."
        )
    return UnreachableError(
        f"{repo}: the hub could not be reached ({cause}). Check the connection and run again: {_KEPT}."
    )
