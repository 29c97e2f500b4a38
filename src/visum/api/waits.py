"""Warnings of an encoding that will take long."""

from collections import Counter
from collections.abc import Iterator

from visum.engine.encoder_runner import EncoderRunner
from visum.engine.prompt import PreparedPrompt

_MANY_PATCHES = 16384  # in one view, whose cost grows with their square
_PICTURE_SECONDS, _VIDEO_SECONDS = 2, 60  # the shortest waits that are worth a warning


def long_waits(prompt: PreparedPrompt, encoder: EncoderRunner, family: str, *, budgeted: bool) -> Iterator[str]:
    """`budgeted` says that the user has chosen the pictures' size."""
    images = [image for image in dict.fromkeys(run.image for run in prompt.runs) if image.rows is None]
    for image in () if budgeted else (image for image in images if not image.in_video):
        large = [view for view in image.plan.views if encoder.patches(view) > _MANY_PATCHES]
        if (seconds := sum(map(encoder.estimate_seconds, large))) >= _PICTURE_SECONDS:
            yield (
                f"a picture takes {image.plan.tokens:,} tokens at {family}'s own limit, and encoding it will take "
                f"about {_spoken(seconds)}. --image-max-tokens 1024 (image_max_tokens) is far quicker, "
                "with less detail."
            )
    views = Counter(view for image in images if image.in_video for view in image.plan.views)
    if (seconds := sum(count * encoder.estimate_seconds(view) for view, count in views.items())) >= _VIDEO_SECONDS:
        yield (
            f"video takes {sum(image.plan.tokens for image in images if image.in_video):,} tokens, and encoding its "
            f"frames alone will take about {_spoken(seconds)}. A lower --max-frames (max_frames) is quicker, as is a "
            "lower --image-max-tokens for most models."
        )


def _spoken(seconds: float) -> str:
    return f"{seconds / 60:.0f} minutes" if seconds >= 100 else f"{seconds:.0f} seconds"
