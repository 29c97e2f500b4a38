"""Many questions in one call. The caller reads each one's pictures while the engine answers the earlier ones."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sized
from functools import partial
from itertools import zip_longest
from queue import SimpleQueue
from typing import Any

from PIL import Image

from visum.api.runner import READERS
from visum.api.stream import Stream, work_of
from visum.engine.engine_thread import wait_for
from visum.engine.messages import Message, as_list
from visum.engine.results import Answer
from visum.errors import Error, RequestError
from visum.media.images import read_image
from visum.media.video import Video

Question = dict[str, Any]  # the `prompt`, `images` and `videos` of one call

_ROUNDS_AHEAD = 8  # behind one long answer, so many times the slots may finish and wait for their place in the order


def pair_up(prompts: Any, images: Any, videos: Any) -> Iterator[Question]:
    """Each prompt with its entry of `images` and of `videos`. One of a kind, alone or in a list, serves them all."""
    one_prompt = isinstance(prompts, str) or (isinstance(prompts, list | tuple) and _is_conversation(prompts))
    columns: dict[str, Any] = {
        "prompt": [prompts] if one_prompt else prompts,
        "images": [images] if _is_one_entry(images) else images,
        "videos": [videos] if _is_one_entry(videos) else videos,
    }
    for name, given in columns.items():
        if isinstance(given, set | frozenset | Mapping) or not isinstance(given, Iterable):
            raise RequestError(f"{name} cannot be of the type {type(given).__name__}. Give a list, in order.")
    counts = {name: len(given) for name, given in columns.items() if isinstance(given, Sized)}
    shared = {name: next(iter(columns.pop(name))) for name, count in counts.items() if count == 1}
    if len(uneven := set(counts.values()) - {1}) > 1:
        raise _uneven(f"the lists have {' and '.join(map(str, sorted(uneven)))} entries")
    if "images" in shared:
        shared["images"] = [one if isinstance(one, Video) else read_image(one) for one in as_list(shared["images"])]
    return (shared | row for row in _rows(columns)) if columns else iter([shared])


def _is_conversation(prompts: Iterable[object]) -> bool:
    return any(isinstance(entry, Message | Mapping) for entry in prompts)


def _is_one_entry(given: object) -> bool:
    """A stack of pictures has four axes, and a column of paths one."""
    kinds = str, bytes, bytearray, memoryview, os.PathLike, Image.Image, Video
    return given is None or isinstance(given, kinds) or hasattr(given, "read") or getattr(given, "ndim", 0) in (2, 3)


def _rows(columns: Mapping[str, Iterable[Any]]) -> Iterator[Question]:
    end = object()
    for entries in zip_longest(*columns.values(), fillvalue=end):
        row = dict(zip(columns, entries, strict=True))
        if ended := [name for name, entry in row.items() if entry is end]:
            raise _uneven(f"the entries for {ended[0]} ran out before the others")
        yield row


def _uneven(cause: str) -> RequestError:
    return RequestError(f"{cause}. Give one entry for each prompt; an entry may be a list of pictures, or None.")


def answer_in_order(
    start: Callable[..., Stream], questions: Iterator[Question], parallel: int, return_exceptions: bool
) -> Generator[Answer | Error, None, None]:
    """A question is taken only when a slot is about to be free. Whatever raises does so after the earlier answers."""
    pending: deque[Stream | Error] = deque()
    running: list[Stream] = []
    finished: SimpleQueue[None] = SimpleQueue()
    width, more, broken = parallel + READERS, True, None
    try:
        while pending or more:
            running = [stream for stream in running if not work_of(stream)[1].done]
            if pending and pending[0] not in running:
                outcome = _outcome(pending.popleft())
                if isinstance(outcome, Error) and not return_exceptions:
                    raise outcome
                yield _without_frames(outcome) if isinstance(outcome, Error) else outcome
            elif more and len(running) < width and len(pending) < width * _ROUNDS_AHEAD:
                try:
                    question = next(questions)
                except StopIteration:
                    more = False
                except Exception as fault:
                    more, broken = False, fault
                else:
                    try:
                        running.append(_run(start(**question), partial(finished.put, None)))
                        pending.append(running[-1])
                    except Error as error:
                        pending.append(_without_frames(error) if return_exceptions else error)
                        more = return_exceptions
            else:
                wait_for(finished)
        if broken:
            raise broken
    finally:
        for stream in running:
            stream.close()


def _run(stream: Stream, finished: Callable[[], object]) -> Stream:
    engine, request = work_of(stream)
    engine.watch(request, lambda: request.done, finished)
    return stream


def _outcome(entry: Stream | Error) -> Answer | Error:
    try:
        return entry if isinstance(entry, Error) else entry.result()
    except Error as error:
        return error


def _without_frames(error: Error) -> Error:
    """They hold the decoded pictures, and a caller may keep thousands of errors."""
    error.__cause__ = error.__context__ = None
    return error.with_traceback(None)
