"""Processes for native code that can neither be interrupted nor told how much memory to use.

A worker answers one call at a time over its standard streams. A message is a JSON header and then some bytes.
While it works it asks its parent for parts of the file, so a path, a pipe and an upload are all alike to it.
"""

import atexit
import io
import json
import os
import struct
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

if sys.platform == "linux":
    import resource

Header = dict[str, Any]

OUT_OF_TIME = 124  # a worker's exit status

_LENGTHS = struct.Struct("<QQ")
_MOST_IDLE = 2
_RETIRING_SECONDS = 3  # a call this long may have left a large heap, and a new worker costs little beside it


def send(pipe: IO[bytes], header: Header, content: Any = b"") -> None:
    text, rest = json.dumps(header).encode(), memoryview(content).cast("B")
    for part in (memoryview(_LENGTHS.pack(len(text), len(rest)) + text), rest):
        while part:
            part = part[pipe.write(part) :]


def receive(pipe: Any) -> tuple[Header, bytearray]:
    def read(count: int) -> bytearray:
        rest = memoryview(buffer := bytearray(count))
        while rest:
            if not (got := pipe.readinto(rest)):
                raise EOFError
            rest = rest[got:]
        return buffer

    text_length, content_length = _LENGTHS.unpack(read(_LENGTHS.size))
    return json.loads(read(text_length)), read(content_length)


class WorkerDied(Exception):
    def __init__(self, status: int) -> None:
        self.status = status


class Worker:
    """The parent's handle on a process that runs a module's `main`."""

    def __init__(self, module: str) -> None:
        self.holds: object = None  # the file that it last worked on
        # Not multiprocessing, which forks a threaded process or imports the user's __main__ again.
        start = f"import sys; sys.path[:] = sys.argv[2:]; from {module} import main; main(int(sys.argv[1]))"
        self._process = subprocess.Popen(
            [sys.executable, "-c", start, str(os.getpid()), *map(str, sys.path)],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C is the parent's to handle
        )
        assert self._process.stdin and self._process.stdout
        self._requests, self._replies = self._process.stdin, self._process.stdout

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def call(self, request: Header, file: IO[bytes]) -> tuple[Header, bytearray]:
        try:
            send(self._requests, request)
            while "read" in (reply := receive(self._replies))[0]:
                offset, count = reply[0]["read"]
                file.seek(offset)
                send(self._requests, {}, file.read(count))
        except (EOFError, BrokenPipeError):
            raise WorkerDied(self._process.wait()) from None
        return reply

    def kill(self) -> None:
        self._process.kill()

    def stop(self) -> None:
        self.kill()
        self._process.wait()
        self.disown()

    def disown(self) -> None:
        self._requests.close()
        self._replies.close()
        self._process.poll()  # in a forked child, this tells Popen that there is nothing to wait for


class Workers:
    """Lends a worker to every caller at once, and keeps a few between calls."""

    def __init__(self, module: str) -> None:
        self._module = module
        self._lock = threading.Lock()
        self._idle: list[Worker] = []
        atexit.register(self.stop_idle)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._leave_to_parent)

    @contextmanager
    def borrow(self, file_key: object) -> Iterator[Worker]:
        """A worker, by choice one that has this file open. One that an exception leaves mid-call is ended."""
        worker, started = self._take(file_key), time.monotonic()
        try:
            yield worker
        except BaseException:
            worker.stop()
            raise
        worker.holds = file_key
        if time.monotonic() - started < _RETIRING_SECONDS:
            with self._lock:
                self._idle.append(worker)
                if len(self._idle) <= _MOST_IDLE:
                    return
                worker = self._idle.pop(0)
        worker.stop()

    def stop_idle(self) -> None:
        with self._lock:
            idle, self._idle = self._idle, []
        for worker in idle:
            worker.stop()

    def _take(self, file_key: object) -> Worker:
        while True:
            with self._lock:
                if not self._idle:
                    break
                self._idle.remove(worker := max(self._idle, key=lambda idle: idle.holds == file_key))
            if worker.alive:
                return worker
            worker.stop()
        return Worker(self._module)

    def _leave_to_parent(self) -> None:
        for worker in self._idle:
            worker.disown()
        self._lock, self._idle = threading.Lock(), []


class Parent:
    """The worker's end: its link to the parent, and the limits that it sets itself."""

    def __init__(self, pid: int) -> None:
        self._requests, self._replies = io.FileIO(os.dup(0)), io.FileIO(os.dup(1), "w")
        os.dup2(2, 1)  # what a library prints is no reply
        self._deadline = float("inf")
        with suppress(OSError), io.FileIO("/proc/self/oom_score_adj", "r+") as score:
            score.write(b"1000")  # if the machine runs out of memory, Linux ends this process first
        threading.Thread(target=self._watch, args=[pid], daemon=True).start()

    def receive(self) -> tuple[Header, bytearray]:
        return receive(self._requests)

    def send(self, header: Header, content: Any = b"") -> None:
        send(self._replies, header, content)

    def limit(self, seconds: float, memory: int) -> None:
        """Processor time from now, which a busy machine or a stopped job does not use up, and bytes in all."""
        self._deadline = time.process_time() + seconds
        _limit_memory(memory)

    def _watch(self, pid: int) -> None:
        # A pipe's end would go unseen in native code, and PR_SET_PDEATHSIG fires when the starting thread ends.
        # On Windows the parent is a launcher, and its number outlives it; there the pipe or the deadline ends this.
        while time.process_time() < self._deadline and (os.name == "nt" or os.getppid() == pid):
            time.sleep(0.2)
        os._exit(OUT_OF_TIME)


@contextmanager
def growing_by_at_most(memory: int) -> Iterator[None]:
    """A tighter limit on the worker's memory, for one step."""
    if sys.platform != "linux":
        yield
        return
    usual, _ = resource.getrlimit(resource.RLIMIT_AS)
    in_use = int(Path("/proc/self/statm").read_bytes().split()[0]) * resource.getpagesize()
    _limit_memory(min(usual, in_use + memory))
    try:
        yield
    finally:
        _limit_memory(usual)


def _limit_memory(memory: int) -> None:
    if sys.platform == "linux":  # other systems do not enforce it
        _, hard = resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, (memory if hard < 0 else min(memory, hard), hard))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


class ParentsFile(io.RawIOBase):
    """The file that the parent passed to the current call."""

    def __init__(self, parent: Parent, size: int) -> None:
        self._parent, self._size, self._position = parent, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        self._parent.send({"read": [self._position, min(len(buffer), 2**22)]})
        _, content = self._parent.receive()
        memoryview(buffer).cast("B")[: len(content)] = content
        self._position += len(content)
        return len(content)
