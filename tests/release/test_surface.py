"""The public surface only grows."""

import tomllib
from pathlib import Path

import pytest
from release.promises import PARTS, broken, promised, signature_lines

import visum


@pytest.mark.parametrize("part", PARTS)
def test_the_surface_is_as_promised(part):
    before, now = promised(part), set(PARTS[part]())
    assert broken(before, now) == [], "Programs rely on these. Put them back."
    assert sorted(now - before) == [], "If these are meant to be public: cd tests && python -m release.promises"


def test_the_package_and_its_metadata_have_one_version():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert visum.__version__ == project["version"]


@pytest.mark.parametrize(
    ("changed", "compatible"),
    [
        (lambda a, b=1, d=3, *, c=2, e=4: None, True),
        (lambda a, b=1, *, e=4, c=2: None, True),
        (lambda a, d=3, b=1, *, c=2: None, False),
        (lambda a, b=1, *, c=2, d: None, False),
        (lambda a, b=5, *, c=2: None, False),
        (lambda a, *, b=1, c=2: None, False),
        (lambda a, b=1: None, False),
    ],
)
def test_only_an_incompatible_signature_loses_a_line(changed, compatible):
    before = set(signature_lines("f", lambda a, b=1, *, c=2: None))
    assert (before <= set(signature_lines("f", changed))) == compatible


@pytest.mark.parametrize(
    ("required", "kept"),
    [("a", True), ("nothing", True), ("a, b, c", False), ("c", False), (None, False)],
)
def test_a_command_may_come_to_need_less_but_never_more(required, kept):
    now = {f"f requires {required}"} if required else set()
    assert (broken({"f requires a, b"}, now) == []) == kept
