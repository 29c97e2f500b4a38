"""Refusing a model whose weights cannot fit in memory, before they are loaded or downloaded."""

import math

from visum.architectures.recording import Recording
from visum.backends import Backends
from visum.backends.memory_limits import OVERRIDE, Limit, memory_limits
from visum.checkpoint.folder import Checkpoint
from visum.checkpoint.pairing import GgufPair
from visum.errors import ModelError
from visum.families.base import Family
from visum.families.registry import open_family

_MOST_BYTES_PER_VALUE = 8  # float32, and as much again for padding


class TooLargeError(ModelError):
    pass


class MemoryCheck:
    """Make it before the model's files are mapped: it notes what the process uses by then."""

    def __init__(self, name: object, backends: Backends) -> None:
        self.name, self.backends, self.limits = name, backends, memory_limits()

    def check(self, family: Family, recording: Recording) -> None:
        mapped = mapped_bytes(family.source)
        values = sum(math.prod(tensor.shape) for tensor in recording.weights.used.values())
        if not self.exceeded(values * _MOST_BYTES_PER_VALUE, mapped):  # most loads end here
            return
        from visum.backends.footprint import held_bytes

        held = sum(held_bytes(self.backends, program) for program in recording.stages.values())
        if limit := self.exceeded(held, mapped):
            from visum.api.smaller_model import readable, suggest

            used = f", of which {readable(limit.used)} is in use" if limit.used > limit.total // 100 else ""
            maps = f", with {readable(mapped)} of mapped files," if limit.counts_maps else ""
            swap = "" if limit.counts_maps else f" To load it anyway, as with swap, set {OVERRIDE} higher."
            raise TooLargeError(
                f"{self.name}: the model does not fit in memory. Its weights{maps} need "
                f"{readable(held + mapped * limit.counts_maps)}, and {limit.name} is {readable(limit.total)}{used}. "
                f"{suggest(self, family, recording)}{swap}"
            )

    def check_before_mapping(self, source: Checkpoint | GgufPair) -> None:
        """A checkpoint's files are mapped when they are first read, which a limit on address space may not allow."""
        if isinstance(source, Checkpoint) and any(limit.counts_maps for limit in self.limits):
            from visum.checkpoint.preview import CheckpointPreview, Folder

            try:
                family = open_family(CheckpointPreview(source.folder, source.name, Folder(source.folder)))
                recording = family.record()
            except (ModelError, OSError, KeyError):  # loading will say what is wrong
                return
            self.check(family, recording)

    def exceeded(self, held: int, mapped: int) -> Limit | None:
        """The limit that is passed by the most."""
        excess = {limit: held + mapped * limit.counts_maps - limit.room for limit in self.limits}
        return max((limit for limit in excess if excess[limit] > 0), key=excess.__getitem__, default=None)


def mapped_bytes(source: Checkpoint | GgufPair) -> int:
    files = [source] if isinstance(source, Checkpoint) else [source.text, source.mmproj]
    tensors = (tensor for file in files for tensor in file.tensors.values())
    return sum((tensor.type.widened_from or tensor.type).size(math.prod(tensor.shape)) for tensor in tensors)
