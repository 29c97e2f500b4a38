"""Many questions in one call. The caller reads each one's pictures while the engine answers the earlier ones."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sized
from functools import partial
from itertools import repeat
from queue import SimpleQueue
from typing import Any

from PIL import Image

from visum.api.runner import READERS
from visum.api.stream import Stream, work_of
from visum.engine.engine_thread import wait_for
from visum.engine.messages import Images, Message, Prompt, as_list
from visum.engine.results import Answer
from visum.errors import Error, RequestError
from visum.media.images import read_image

Question = tuple[Prompt, Images]

_ROUNDS_AHEAD = 8  # behind one long answer, so many times the slots may finish and wait for their place in the order


def pair_up(prompts: Any, images: Any) -> Iterator[Question]:
    """Each prompt with its entry of `images`. One prompt or picture, alone or in a list of one, serves them all."""
    if isinstance(prompts, str) or (isinstance(prompts, list | tuple) and _is_conversation(prompts)):
        prompts = [prompts]
    if images is None or _is_one_picture(images):
        images = [images]
    for name, given in ("prompts", prompts), ("images", images):
        if isinstance(given, set | frozenset | Mapping) or not isinstance(given, Iterable):
            raise RequestError(f"{name} is of type {type(given).__name__}. Give them in order, as a list.")
    counts = [len(given) if isinstance(given, Sized) else None for given in (prompts, images)]
    if counts[1] == 1:
        shared = [read_image(image) for image in as_list(next(iter(images)))]
        return zip(prompts, repeat(shared))
    if counts[0] == 1:
        return zip(repeat(next(iter(prompts))), images)
    if None not in counts and counts[0] != counts[1]:
        raise _uneven(f"there are {counts[0]} prompts and {counts[1]} entries in images")
    return _in_pairs(prompts, iter(images))


def _is_conversation(prompts: Iterable[object]) -> bool:
    return any(isinstance(entry, Message | Mapping) for entry in prompts)


def _is_one_picture(images: object) -> bool:
    """A stack of pictures has four axes, and a column of paths one."""
    kinds = str, bytes, bytearray, memoryview, os.PathLike, Image.Image
    return isinstance(images, kinds) or hasattr(images, "read") or getattr(images, "ndim", 0) in (2, 3)


def _in_pairs(prompts: Iterable[Prompt], images: Iterator[Any]) -> Iterator[Question]:
    end: Any = object()
    for prompt in prompts:
        if (entry := next(images, end)) is end:
            raise _uneven("there are more prompts than entries in images")
        yield prompt, entry
    if next(images, end) is not end:
        raise _uneven("there are more entries in images than prompts")


def _uneven(cause: str) -> RequestError:
    return RequestError(f"{cause}. Give one entry for each prompt; an entry may be a list of pictures, or None.")


def answer_in_order(
    start: Callable[[Prompt, Images], Stream], questions: Iterator[Question], parallel: int, return_exceptions: bool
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
                        running.append(_run(start(*question), partial(finished.put, None)))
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
