"""Why two sides' views differ, as far as their pixels tell."""

from collections.abc import Sequence

import numpy as np

from visum.ops.tensor import Floats
from visum.verify.stages import view_sizes
from visum.verify.tolerances import GREY_LEVELS

_LEAST_BORDER = 4  # lines: a filter's reach can add or take a few from a picture's own plain margin
_ROUNDING_LEVELS = 2.5


def size_cause(found: Sequence[Floats], expected: Sequence[Floats], unit: int) -> str | None:
    """None if the views have the same sizes. `unit` is the side of one token."""
    own, theirs = (np.array([view.shape for view in views]) for views in (found, expected))
    sizes = f"visum's views are {view_sizes(found)}, and the reference's {view_sizes(expected)}"
    if len(own) != len(theirs):
        return f"the picture is tiled differently: {sizes}"
    if gap := np.abs(own - theirs).max():
        return f"{'a size is rounded the other way' if gap <= unit else 'the size limits differ'}: {sizes}"
    return None


def pixel_cause(
    found: Sequence[Floats], expected: Sequence[Floats], mean: Sequence[float], std: Sequence[float]
) -> str:
    """For views of the same sizes. `mean` and `std` are visum's."""
    index = int(np.argmax([np.abs(own - theirs).mean() for own, theirs in zip(found, expected, strict=True)]))

    def in_levels(view: Floats) -> Floats:
        return (view.astype(np.float64) * std + mean) * 255  # type: ignore[return-value]

    own, theirs = in_levels(found[index]), in_levels(expected[index])
    for other, view in enumerate(expected):
        if view.shape == own.shape and _equal(own, in_levels(view)):
            return f"the views are in another order: visum's view {index + 1} is the reference's view {other + 1}"
    if _equal(own[..., ::-1], theirs):
        return "red and blue are swapped"
    return (
        _normalisation(own, theirs, mean, std)
        or _padding(own, theirs)
        or _displacement(own, theirs)
        or _filter(own, theirs)
    )


def _equal(own: Floats, theirs: Floats) -> bool:
    return bool(np.abs(own - theirs).max() <= GREY_LEVELS)


def _normalisation(own: Floats, theirs: Floats, mean: Sequence[float], std: Sequence[float]) -> str | None:
    """If each channel is a linear function of visum's, that function gives the reference's mean and deviation."""
    spread, their_spread = own.std(axis=(0, 1)), theirs.std(axis=(0, 1))
    scale = np.divide(their_spread, spread, out=np.ones(3), where=np.minimum(spread, their_spread) > GREY_LEVELS)
    offset = theirs.mean(axis=(0, 1)) - scale * own.mean(axis=(0, 1))
    if not _equal(own * scale + offset, theirs):
        return None
    pairs = {"mean": (mean, (mean - offset / 255) / scale), "deviation": (std, std / scale)}
    wrong = [
        f"visum's pixel {name} is {_triple(used)}, and the reference's is {_triple(implied)}"
        for name, (used, implied) in pairs.items()
        if not np.allclose(used, implied, rtol=0, atol=GREY_LEVELS / 255 / 4)
    ]
    return f"the same pixels are normalised differently: {'; '.join(wrong)}"


def _triple(values: Sequence[float]) -> str:
    return f"({', '.join(f'{round(value, 4) + 0:g}' for value in values)})"


def _border(view: Floats) -> int:
    """The lines of one plain colour, counted inwards from each edge."""
    edges = view, view[::-1], view.swapaxes(0, 1), view.swapaxes(0, 1)[::-1]
    return sum(int(np.cumprod((lines == lines[0, 0]).all(axis=(1, 2))).sum()) for lines in edges)


def _padding(own: Floats, theirs: Floats) -> str | None:
    border, their_border = _border(own), _border(theirs)
    if abs(border - their_border) > _LEAST_BORDER + min(border, their_border) // 4:
        who = (
            "visum pads the picture where the reference" if border > their_border else "the reference pads where visum"
        )
        return f"{who} stretches or crops it: one view has {border} plain lines at its edges, against {their_border}"
    if min(border, their_border) > _LEAST_BORDER and not _equal(own[0, 0], theirs[0, 0]):
        return f"the padding's colour is {_triple(own[0, 0].round())}, against {_triple(theirs[0, 0].round())}"
    return None


def _displacement(own: Floats, theirs: Floats) -> str | None:
    """A small shift or stretch leaves a difference that follows the picture's slope."""
    grey, gap = (own + theirs).mean(axis=2) / 2, (own - theirs).mean(axis=2).ravel()
    places = np.meshgrid(*(np.linspace(0, 1, side) for side in grey.shape), indexing="ij")
    ends = zip(np.gradient(grey), places, strict=True)
    terms = np.stack([(slope * end).ravel() for slope, place in ends for end in (place, 1 - place)], axis=1)
    shifts = np.linalg.lstsq(terms, gap)[0]
    if np.sum((gap - terms @ shifts) ** 2) >= np.sum(gap**2) / 2:
        return None
    return (
        f"the picture is displaced by up to about {np.abs(shifts).max():.1f} pixels: "
        "a size or a crop's offset is rounded the other way"
    )


def _filter(own: Floats, theirs: Floats) -> str:
    gaps = np.abs(own - theirs)
    extent = f"{np.mean(gaps > GREY_LEVELS):.1%} of one view's values differ, by up to {gaps.max():.0f} grey levels"
    if gaps.max() < _ROUNDING_LEVELS:
        return f"the resize rounds differently, as Pillow and torchvision do: {extent}"
    detail, their_detail = (sum(np.mean(np.diff(view, axis=axis) ** 2) for axis in (0, 1)) for view in (own, theirs))
    if detail > 1.02 * their_detail:
        return f"visum's view is sharper, so its resize lacks antialiasing or has another filter: {extent}"
    if their_detail > 1.02 * detail:
        return f"visum's view is softer, so its resize has another filter, such as bilinear for bicubic: {extent}"
    return f"the picture is cropped, placed or filtered differently: {extent}"
