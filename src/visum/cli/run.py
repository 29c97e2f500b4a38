"""`visum run`: one answer, streamed."""

import argparse
import json
import sys

import visum
from visum.cli import flags
from visum.cli.answers import explain_ending, follow
from visum.cli.pictures import MEDIA_MARKER, RAW_MARKER, add_picture_flags, file_names, place_pictures, read_files
from visum.cli.terminal import exit_on_interrupt, note
from visum.cli.videos import VideoName, add_video_flags, video_settings

JSON_KEYS = (
    "text",
    "finish_reason",
    "prompt_ids",
    "image_tokens",
    "output_ids",
    "logprobs",
    "forward_passes",
    "backend",
    "timings",
)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s -m MODEL [--image FILE]... [--video FILE]... -p TEXT [options]"
    parser.epilog = (
        f"Pictures and videos go before the text, or where it has {MEDIA_MARKER}. "
        f"A prompt that holds {RAW_MARKER} is raw. "
        "With no prompt, a chat starts. Flags that only tune llama.cpp, such as -ngl, are accepted."
    )
    parser.add_argument("--json", action="store_true", help="print one object, with tokens and timings")
    parser.add_argument("--raw", action="store_true", help="apply no chat template, and let control tokens count")
    flags.add_prompt_flags(parser)
    add_picture_flags(parser)
    add_video_flags(parser)
    flags.add_model_flags(parser)
    flags.add_generation_flags(parser)
    parser.set_defaults(refuse=parser.error)


def execute(arguments: argparse.Namespace) -> int | None:
    prompt, system = flags.read_prompt(arguments)
    if prompt is None:
        if arguments.json or arguments.raw or not sys.stdin.isatty():
            arguments.refuse("there is no prompt. Give one with -p or -f, or use `visum chat`.")
        from visum.cli import chat

        return chat.execute(arguments)

    raw = arguments.raw or RAW_MARKER in prompt
    if raw and system is not None:
        raise visum.RequestError(f"-sys needs the chat template, and --raw or {RAW_MARKER} skips it. Leave one out.")
    has_video = any(isinstance(name, VideoName) for name in arguments.image)
    if not has_video and any(value is not None for value in video_settings(arguments).values()):
        note("warning: --fps, --max-frames, --start and --end apply only to --video. A GIF plays only as one.")
    with exit_on_interrupt():
        options = flags.generation_options(arguments)
        prompts = place_pictures(prompt, read_files(file_names(arguments.image), arguments), raw)
    model = flags.load_model(arguments, cache_mb=0)
    while prompts:
        # Popped, so that the full-size pixels are freed before the encoder runs.
        answer = follow(
            lambda progress: model.stream(prompts.pop(0), system=system, raw=raw, progress=progress, **options),
            quiet=arguments.json,
        )
        if arguments.json:
            keys = *JSON_KEYS, "reasoning", "confidence"
            print(json.dumps({key: getattr(answer, key) for key in keys}), flush=True)
        explain_ending(answer, arguments, model.context)
    return None
