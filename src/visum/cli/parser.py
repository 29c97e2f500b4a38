"""A subcommand's parser, which reads a command line the way llama.cpp's programs do."""

import argparse
import os
import re
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any


class CommandParser(argparse.ArgumentParser):
    """Underscores stand for hyphens, a value may begin with "-", and llama.cpp's other flags are known by name."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        arguments, left = super().parse_known_args(list(self._normalise(args)), namespace)
        listed = next((action for action in self._get_positional_actions() if action.nargs in ("*", "+")), None)
        if listed and not any(word.startswith("-") for word in left):
            # argparse fills such a list once, and leaves over the words that follow a later flag.
            words = [self._get_value(listed, word) for word in left]
            setattr(arguments, listed.dest, [*getattr(arguments, listed.dest), *words])
        elif left:
            self.error(f"{left[0]!r} belongs to no flag. {self._advice(left[0])}")
        return arguments, []

    def _advice(self, stray: str) -> str:
        if stray.startswith(("\N{EN DASH}", "\N{EM DASH}")):
            return "Type a flag's dashes as plain hyphens."
        if not stray.strip():
            return "Remove the space after the backslash that continues a line."
        if "--image" in self._option_string_actions and os.path.isfile(stray):  # noqa: PTH113 (pathlib's can raise)
            videos = " and --video before each video" if "--video" in self._option_string_actions else ""
            return f"Write --image before each picture{videos}, or use `visum batch` for an answer to each."
        return f'Put straight quotes (") around a value with spaces, or see `{self.prog} --help`.'

    def _normalise(self, given: Iterable[str]) -> Iterator[str]:
        words, actions = deque(given), self._option_string_actions
        while words and words[0] != "--":
            word = words.popleft()
            flag, equals, value = word.partition("=")
            if flag.startswith("--"):
                flag = flag.replace("_", "-")
            if flag in actions:
                if not equals and actions[flag].nargs is None and words and words[0] not in (*actions, "--"):
                    equals, value = "=", words.popleft()
                # argparse loses an empty value that is joined to its flag.
                yield from [flag, ""] if equals and not value else [flag + equals + value]
            elif re.fullmatch(r"--?[A-Za-z][A-Za-z0-9-]*", flag) and not re.fullmatch(r"-[a-z][0-9]+", flag):
                # Left to argparse, llama.cpp's -mg would be read as -m g.
                words.extendleft([value] if equals else [])
                self._take_foreign(flag, words)
            else:
                yield word
        yield from words

    def _take_foreign(self, flag: str, following: deque[str]) -> None:
        from visum.cli.llama_flags import take_flag

        if flag in ("--image", "--video") and "--files-from" in self._option_string_actions:
            self.error(f"there is no flag {flag}. Name the files or folders with no flag before them.")
        if "--threads" not in self._option_string_actions:
            self.error(f"there is no flag {flag}. See `{self.prog} --help`.")
        if problem := take_flag(flag, following):
            self.error(problem)

    def error(self, message: str) -> Any:
        """One line: the usage of a command with forty flags would bury it."""
        if message.startswith("one of the arguments -m/--model"):
            from visum.cli.models import suggestion

            advice = suggestion(self.prog.split()[-1])
            message = f"a model is required: -m/--model or -hf. {advice} `visum models` lists more."
        self.exit(2, f"{self.prog}: error: {message}\n")
