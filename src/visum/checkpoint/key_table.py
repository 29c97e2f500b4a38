"""One table of keys for a part of a model, which serves the checkpoint, the GGUF reader and the converter.

The table is a dataclass: each field made by `key` says where both formats keep it.
"""

from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass, field, fields
from types import SimpleNamespace
from typing import Any, ClassVar, Self, TypeAlias

from visum.checkpoint.model_files import ModelFiles, Section
from visum.checkpoint.settings import REQUIRED, Settings
from visum.ops.tensor import Tensor

_ABSOLUTE = ("clip.", "visum.", "vision.")  # GGUF keys that take no prefix
_GETTERS: dict[Any, str] = {int: "integer", float: "number", bool: "flag", str: "string"}
_GETTERS |= {int | None: "integer", float | None: "number", tuple[int, ...]: "integers", tuple[float, ...]: "numbers"}
_SAME = object()

AllowedValues: TypeAlias = dict[str, tuple[Any, ...]]


@dataclass(frozen=True)
class Reading:
    """What a key that needs more than a look-up is given."""

    files: ModelFiles
    settings: Settings  # the table's section
    so_far: Any  # has the fields that have been read, as attributes
    default: Any


Source: TypeAlias = str | Callable[[Reading], Any] | None  # a key's name, a function, or nothing: take the default


@dataclass(frozen=True)
class _Key:
    sources: tuple[Source, Source]  # in a checkpoint, and in GGUF
    defaults: tuple[Any, Any]
    write: Callable[[Any], Mapping[str, Any]] | None


def key(
    checkpoint: Source,
    gguf: Source,
    default: Any = REQUIRED,
    *,
    gguf_default: Any = _SAME,
    write: Callable[[Any], Mapping[str, Any]] | None = None,
    **field_options: Any,
) -> Any:
    """`default` is what the reference assumes; a function computes it from the fields before. The converter stores
    the value under `gguf`, if that is a name, or else whatever keys and tensors `write` makes of the whole table.
    """
    defaults = default, default if gguf_default is _SAME else gguf_default
    return field(metadata={"key": _Key((checkpoint, gguf), defaults, write)}, **field_options)


def has_tensor(name: str) -> Callable[[Reading], bool]:
    return lambda reading: name in reading.files.tensors


def choice(name: str, values: Mapping[Any, Any]) -> Callable[[Reading], Any]:
    """A key whose value must be one of the mapping's, and stands for what that maps to."""

    def read(reading: Reading) -> Any:
        settings = reading.files.root("vision") if name.startswith(_ABSOLUTE) else reading.settings
        settings.require(name, *values)
        if name in settings:
            return values[settings.values[name]]
        settings.assume(name, reading.default)
        return reading.default

    return read


@dataclass(frozen=True, kw_only=True)
class KeyTable:
    section: ClassVar[Section]
    only: ClassVar[AllowedValues] = {}  # a checkpoint's keys for which just these values are implemented
    inert_keys: ClassVar[str] = ""  # a regular expression for keys that change nothing, in either format
    tensor_names: ClassVar[dict[str, str]] = {}  # from a checkpoint's modules to GGUF's; N is a layer's number
    held_tensors: ClassVar[tuple[str, ...]] = ()  # those that it uses outside any forward pass
    unquantised: ClassVar[str] = ""  # a regular expression for matrices that llama.cpp reads only as F32

    @classmethod
    def read(cls, files: ModelFiles, defaults: Mapping[str, Any] = {}, **fixed: Any) -> Self:
        """`defaults` replace the table's own, for a checkpoint. `fixed` fields are not read."""
        settings, so_far = files.section(cls.section), SimpleNamespace(**fixed)
        for name, allowed in () if files.is_gguf else cls.only.items():
            settings.require(name, *allowed)
        for entry in fields(cls):
            if entry.name in fixed:
                continue
            if "key" not in entry.metadata:
                assert entry.default is not MISSING, entry.name
                setattr(so_far, entry.name, entry.default)
                continue
            source, default = (
                part[files.is_gguf] for part in (entry.metadata["key"].sources, entry.metadata["key"].defaults)
            )
            default = default if files.is_gguf else defaults.get(entry.name, default)
            value = default = default(so_far) if callable(default) else default
            if isinstance(source, str):
                home = files.root(cls.section) if source.startswith(_ABSOLUTE) else settings
                least = {"minimum": 0} if entry.type is int and default == 0 else {}  # a count of optional parts
                value = getattr(home, _GETTERS[entry.type])(source, default, **least)
            elif source:
                value = source(Reading(files, settings, so_far, default))
            setattr(so_far, entry.name, value)
        return cls(**vars(so_far))

    def gguf_entries(self, prefix: str) -> dict[str, Any]:
        """The keys of a converted file, and any tensors that hold settings."""
        entries: dict[str, Any] = {}
        for entry in fields(self):
            if own := entry.metadata.get("key"):
                if own.write:
                    entries |= own.write(self)
                elif isinstance(own.sources[1], str):
                    entries[own.sources[1]] = getattr(self, entry.name)
        return {
            name if name.startswith(_ABSOLUTE) or isinstance(value, Tensor) else prefix + name: value
            for name, value in entries.items()
            if value is not None
        }

    def to_gguf_layout(self, tensors: dict[str, Tensor]) -> None:
        """Change a checkpoint's renamed tensors as llama.cpp's converter does. visum computes with that layout."""

    def is_inert(self, tensor_name: str) -> bool:
        """Whether the reference, too, leaves this tensor unused."""
        return False
