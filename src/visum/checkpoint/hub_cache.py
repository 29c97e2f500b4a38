"""What the hub's cache has of a repository.

huggingface_hub says so, but importing its calls takes longer than loading a small model. So its answer is noted, and
stands until anything changes in the repository's part of the cache.
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Snapshot:
    folder: Path
    listed: list[str] | None  # the repository's files, unless a program that keeps no list filled the cache

    def present(self) -> list[str]:
        """A file gets its name in a snapshot only once it is complete."""
        return sorted(path.relative_to(self.folder).as_posix() for path in self.folder.rglob("*") if path.is_file())


def cache_folder() -> Path:
    return _folder("hub", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE")


def cached_revisions() -> Iterator[tuple[str, str]]:
    """Each cached repository with `main`, or with its commits if it was only ever fetched by other revisions."""
    for folder in sorted(cache_folder().glob("models--*--*")):
        commits = sorted(path.name for path in folder.glob("snapshots/*"))
        for revision in ["main"] if any(folder.glob("refs/main")) else commits:
            yield folder.name.removeprefix("models--").replace("--", "/"), revision


def cached_snapshot(repo: str, revision: str) -> Snapshot | None:
    """Makes no network call."""
    key = hashlib.sha256(os.fsencode(f"{cache_folder().absolute()} {repo} {revision}")).hexdigest()[:32]
    note = _folder("assets", "HF_ASSETS_CACHE") / "visum" / f"{key}.json"
    with contextlib.suppress(OSError, ValueError, TypeError):  # no note, or half of one
        folder, listed, state = json.loads(note.read_bytes())
        if state == _state(Path(folder)):
            return Snapshot(Path(folder), listed)
    from visum.checkpoint import hub_client

    if snapshot := hub_client.find_cached(repo, revision):
        with contextlib.suppress(OSError):  # a read-only home only makes the next start slower
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_text(json.dumps([str(snapshot.folder), snapshot.listed, _state(snapshot.folder)]))
    return snapshot


def _state(snapshot: Path) -> str:
    """A digest of the names and times of all that the cache holds of the snapshot's repository."""
    entries = sorted((str(path), path.lstat().st_mtime_ns) for path in snapshot.parent.parent.rglob("*"))
    return hashlib.sha256(ascii(entries).encode()).hexdigest()


def _folder(name: str, *variables: str) -> Path:
    """By the environment variables that huggingface_hub documents."""
    home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    return Path(os.path.expandvars(next(filter(None, map(os.environ.get, variables)), Path(home, name)))).expanduser()
