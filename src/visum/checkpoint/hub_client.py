"""The network calls to the hub, with its failures put into words. Imported only when a download is needed."""

import errno
import glob
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils import logging
from huggingface_hub.utils.tqdm import tqdm

from visum.checkpoint.hub_cache import cache_folder
from visum.errors import ModelError

_FIRST_ANSWER_SECONDS = 30

# The base class of the HTTP library's errors. Which library that is depends on huggingface_hub's version.
_HttpError: type[Exception] = next(base for base in errors.HfHubHTTPError.__mro__ if base.__name__ == "HTTPError")


class UnreachableError(ModelError):
    """The hub gave no answer."""


class _NoBar(tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": True})  # type: ignore[no-untyped-call]


def list_files(repo: str) -> list[str]:
    with _calling_hub(repo):
        # This call fails at once when there is no network, where the listing would retry for over 20 s.
        huggingface_hub.model_info(repo, timeout=_FIRST_ANSWER_SECONDS)
        return sorted(huggingface_hub.list_repo_files(repo))


def download(repo: str, names: list[str], progress: bool) -> Path:
    """Fetch those of the files that the cache lacks, and return the snapshot's folder."""
    with _calling_hub(repo):
        folder = huggingface_hub.snapshot_download(
            repo,
            allow_patterns=[glob.escape(name) for name in names],
            cache_dir=cache_folder(),
            tqdm_class=None if progress else _NoBar,
        )
    return Path(folder)


@contextmanager
def _calling_hub(repo: str) -> Iterator[None]:
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    try:
        yield
    except errors.GatedRepoError as error:
        raise ModelError(
            f"{repo}: the repository is gated. Accept its terms at https://huggingface.co/{repo}, "
            "then run `hf auth login` or set HF_TOKEN."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise ModelError(
            f"{repo}: no such folder, and no such repository on the hub. Check the name; "
            "for a private repository, run `hf auth login` or set HF_TOKEN."
        ) from error
    except errors.OfflineModeIsEnabled as error:
        raise UnreachableError(
            f"{repo}: the model is not whole in the cache ({cache_folder()}), and HF_HUB_OFFLINE forbids a download. "
            "Unset it, or name a local copy."
        ) from error
    except (OSError, _HttpError, errors.XetDownloadError) as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS):
            raise ModelError(
                f"{repo}: cannot write to {cache_folder()} ({error.strerror}). Set HF_HUB_CACHE to a folder with room."
            ) from error
        raise UnreachableError(
            f"{repo}: the model is not whole in the cache, and the hub could not be reached "
            f"({' '.join(str(error).split())}). Check the connection and run again: finished files are kept."
        ) from error
    finally:
        logging.set_verbosity(verbosity)
