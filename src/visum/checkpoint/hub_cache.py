"""The hub's cache, read without huggingface_hub, which is slow to import."""

import os
from dataclasses import dataclass
from pathlib import Path

from visum.checkpoint.settings import Settings


@dataclass(frozen=True)
class Snapshot:
    folder: Path
    present: list[str]
    listed: list[str]  # the repository's files where the cache records them, else the same as `present`


def cache_folder() -> Path:
    home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    cache = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE") or Path(home, "hub")
    return Path(os.path.expandvars(cache)).expanduser()


def cached_snapshot(repo: str) -> Snapshot | None:
    """What the cache has of the main branch. A file gets its name in a snapshot only once it is complete."""
    root = cache_folder() / f"models--{repo.replace('/', '--')}"
    if not (root / "refs" / "main").is_file():
        return None
    commit = (root / "refs" / "main").read_text(encoding="utf-8").strip()
    folder, tree = root / "snapshots" / commit, root / "trees" / f"{commit}.json"
    present = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    listed = sorted(Settings.from_json(tree).section("files").values) if tree.is_file() else []
    return Snapshot(folder, present, listed or present)
