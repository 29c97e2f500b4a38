import pytest

from visum.checkpoint.settings import Settings
from visum.errors import ModelError


@pytest.mark.parametrize(
    ("getter", "value", "expected"),
    [
        ("integer", 3, 3),
        ("integer", 1e3, 1000),
        ("number", 2, 2.0),
        ("flag", False, False),
        ("string", "", ""),
        ("integers", -2, (-2,)),
        ("integers", [0, -1], (0, -1)),
        ("integers", [], ()),
        ("numbers", [1, 0.5], (1.0, 0.5)),
    ],
)
def test_values_come_back_typed(getter, value, expected):
    settings = Settings({"key": value}, "config.json")
    assert repr(getattr(settings, getter)("key", None)) == repr(expected)
    assert settings.assumed == {}


@pytest.mark.parametrize(
    ("getter", "value"),
    [
        *[("integer", value) for value in (0, True, 1.5, "1", [1], float("inf"))],
        *[("number", value) for value in (float("nan"), float("-inf"), 10**400, True, "1")],
        ("flag", 1),
        ("string", 1),
        ("integers", [1, [2]]),
        ("integers", "12"),
        ("numbers", [1, None]),
        ("section", [1]),
    ],
)
def test_a_wrong_type_names_the_file_and_the_key(getter, value):
    section = Settings({"text": {"key": value}}, "config.json").section("text")
    with pytest.raises(ModelError, match=r"^config\.json: text\.key must be"):
        getattr(section, getter)("key")


def test_minimum_can_be_lowered():
    assert Settings({"id": 0}, "config.json").integer("id", minimum=0) == 0


def test_null_is_absent_and_defaults_are_recorded_across_sections():
    settings = Settings({"a": None, "vision": {"depth": 2, "inner": None}}, "config.json")
    vision = settings.section("vision")
    assert ("a" in settings, "depth" in vision) == (False, True)
    assert (settings.integer("a", 7), vision.integer("depth", 9), vision.section("inner").flag("b", None)) == (
        7,
        2,
        None,
    )
    assert settings.assumed == {"a": 7, "vision.inner.b": None}
    with pytest.raises(ModelError, match=r"^config\.json: a is missing"):
        settings.integer("a")


def test_require_refuses_only_other_values():
    settings = Settings({"act": "relu", "scaling": None}, "config.json")
    settings.require("act", "gelu", "relu")
    settings.require("scaling")
    settings.require("absent", 1)
    with pytest.raises(ModelError, match=r"act = 'relu' is unsupported.*'gelu' or 'silu'"):
        settings.require("act", "gelu", "silu")
