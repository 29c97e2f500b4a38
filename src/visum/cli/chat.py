"""`visum chat`: a conversation in the terminal."""

import argparse
import contextlib
import os
import re
import shlex
import sys
from collections.abc import Callable
from importlib import import_module
from urllib.parse import unquote

import visum
from visum.cli import flags
from visum.cli.answers import explain_ending, follow
from visum.cli.pictures import Files, add_picture_flags, file_names, place_pictures, read_files
from visum.cli.terminal import exit_on_interrupt, harmless, note
from visum.cli.videos import VideoName, add_video_flags

_HELP = "/image FILE adds a picture, /video FILE a clip, /clear starts afresh, /exit leaves. Ctrl-C stops an answer."


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s -m MODEL [--image FILE]... [--video FILE]... [options]"
    parser.epilog = f"{_HELP} A prompt given here is the first message."
    flags.add_prompt_flags(parser)
    add_picture_flags(parser)
    add_video_flags(parser)
    flags.add_model_flags(parser)
    flags.add_generation_flags(parser)


def execute(arguments: argparse.Namespace) -> int:
    prompt, system = flags.read_prompt(arguments)
    with exit_on_interrupt():
        chat = _Chat(arguments)
        chat.attach(list(file_names(arguments.image)))
    return chat.talk(flags.load_model(arguments, cache_mb=0), system, prompt)


class _Chat:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments = arguments
        self._options = flags.generation_options(arguments)
        self._files: Files = []  # they go with the next message
        self._interactive = sys.stdin.isatty()
        self._typed_so_far: Callable[[], str] = str

    def talk(self, model: "visum.Model", system: str | None, line: str | None) -> int:
        """On a terminal nothing ends the chat but the user. From a pipe, the first failure does."""
        conversation = model.chat(system=system)
        if self._interactive:
            with contextlib.suppress(ImportError):  # Windows has none, and its console edits lines itself
                readline = import_module("readline")
                readline.parse_and_bind("set enable-bracketed-paste on")  # pasted lines make one message
                self._typed_so_far = readline.get_line_buffer
            print(_HELP, file=sys.stderr)
        while (line := self._read() if line is None else line).strip() not in ("/exit", "/quit"):
            try:
                self._obey(conversation, line.strip(), model.context)
            except (visum.Error, KeyboardInterrupt) as problem:
                if not self._interactive:
                    raise
                advice = " /clear starts afresh." if isinstance(problem, visum.ContextError) else ""
                note(f"{problem}{advice}" if isinstance(problem, visum.Error) else "stopped; that turn is forgotten.")
            line = None
        return 0

    def attach(self, names: list[str]) -> None:
        self._files += read_files(names, self._arguments)

    def _read(self) -> str:
        """Ctrl-C drops a half-typed line, and on an empty one leaves."""
        try:
            return input("> " if self._interactive and sys.stdout.isatty() else "").removeprefix("\ufeff")
        except KeyboardInterrupt:
            print(file=sys.stderr)
            if self._typed_so_far():
                return ""
            raise
        except UnicodeDecodeError:
            raise visum.RequestError(f"the input is not {sys.stdin.encoding} text. Check its encoding.") from None
        except EOFError:
            if self._interactive:
                print(file=sys.stderr)
            return "/exit"

    def _obey(self, conversation: "visum.Conversation", line: str, context: int) -> None:
        if self._interactive and _only_dropped_files(line):
            line = f"/image {line}"
        command, _, rest = line.partition(" ")
        if command in ("/image", "/video"):
            from visum.media.video import is_video

            if not rest.strip():
                raise visum.RequestError(f"{command} needs a file. Type its path, or drag it here.")
            names = dropped_paths(rest.strip())
            self.attach([VideoName(name) if command == "/video" or is_video(name) else name for name in names])
            print(harmless(f"Added {', '.join(names)} to the next message."), file=sys.stderr)
        elif line == "/clear":
            conversation.clear()
            self._files = []
            print("The chat is empty.", file=sys.stderr)
        elif line == "/help":
            print(_HELP, file=sys.stderr)
        elif command.startswith("/") and command[1:].isalpha():
            raise visum.RequestError(f"{line} is not a command. {_HELP}")
        elif line:
            [parts] = place_pictures(line, self._files, raw=False)
            answer = follow(lambda progress: conversation.stream(parts, progress=progress, **self._options))
            self._files = []
            explain_ending(answer, self._arguments, context)


def _only_dropped_files(line: str) -> bool:
    """Sent as text, a picture's path would get an answer that is made up."""
    return line.lstrip("'\"").startswith(("/", "file://")) and all(map(os.path.isfile, dropped_paths(line)))


def dropped_paths(text: str) -> list[str]:
    """A path as typed, or several as a terminal writes them for dragged files: quoted, escaped or as file URLs."""
    names = [text]
    if not os.path.exists(os.path.expanduser(text)):  # noqa: PTH110, PTH111 (pathlib's can raise)
        with contextlib.suppress(ValueError):  # an apostrophe in a name
            words = shlex.split(text)
            if re.search(r"""["'\\]|^file://| /""", text) or all(map(os.path.isfile, words)):
                names = words
    names = [unquote(name.removeprefix("file://")) if name.startswith("file://") else name for name in names]
    return list(file_names(names))
