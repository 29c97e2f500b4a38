"""What to try in place of a model that does not fit in memory."""

import contextlib
import math
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from visum.architectures.recording import Recording
from visum.backends import Backends
from visum.backends.footprint import held_bytes
from visum.checkpoint.folder import Checkpoint
from visum.checkpoint.gguf_file import part_names
from visum.checkpoint.hub_gguf import choose_pair, quant_of, text_models
from visum.checkpoint.ollama import OllamaPair
from visum.checkpoint.pairing import GgufPair, pair_with
from visum.checkpoint.preview import CheckpointPreview, Folder, GgufPreview, Store
from visum.checkpoint.sources import hub_model
from visum.errors import ModelError
from visum.families.base import Family
from visum.families.registry import open_family
from visum.ops.backend import HostBackend
from visum.ops.tensor import Tensor
from visum.ops.weight_types import WEIGHT_TYPES, WeightType
from visum.quantising.mixes import MIXES, choose_types

if TYPE_CHECKING:
    from visum.api.memory import MemoryCheck

_MIXES = ("Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q3_K_M", "Q2_K")  # from the best down
_TYPES = {kind.name: kind for kind in WEIGHT_TYPES.values()}


def readable(size: float) -> str:
    return f"{size / 1e9:.2f} GB" if size >= 1e9 else f"{size / 1e6:.{0 if size >= 1e8 else 2}f} MB"


def suggest(memory: "MemoryCheck", family: Family, recording: Recording) -> str:
    native = Backends([backend for backend in memory.backends.chain if isinstance(backend, HostBackend)])
    flag = "" if len(native.chain) == len(memory.backends.chain) else " with --backend cpu"
    estimate = _Estimate(memory, native)
    if flag and (need := estimate.need(recording)):
        return f"PyTorch expands the weights. Try --backend cpu, which needs {readable(need)}."
    with contextlib.suppress(ModelError, OSError):  # the hub may be out of reach
        for name, need in _existing(estimate, family, recording):
            return f"Try {name}{flag}, which needs {readable(need)}."
    for mix in _MIXES:
        if need := estimate.need(recording, _types_in(mix, family, recording)):
            return f"As {mix}{flag} it would need about {readable(need)}: {_how_to_get(memory.name, family, mix)}."
    return "No quantised file of it would fit either. Use a smaller model."


class _Estimate:
    def __init__(self, memory: "MemoryCheck", backends: Backends) -> None:
        self.memory, self._backends = memory, backends

    def need(self, recording: Recording, types: Mapping[Tensor, WeightType] = {}) -> int | None:
        """The bytes that the model takes, or would with these tensors in other types; None if that is too many."""
        by_data = {id(tensor.data): kind for tensor, kind in types.items()}
        by_half: dict[tuple[int, ...], WeightType] = {
            (t.shape[0], t.shape[1] // 2, t.shape[2]): kind for t, kind in types.items() if len(t.shape) == 3
        }

        def retype(tensor: Tensor) -> WeightType:
            """An op's matrix may be some rows of a stored one, or a half of each of a stack's."""
            return types.get(tensor) or by_data.get(id(tensor.data)) or by_half.get(tensor.shape, tensor.type)

        held = sum(held_bytes(self._backends, program, retype) for program in recording.stages.values())
        stored = [(retype(tensor), math.prod(tensor.shape)) for tensor in recording.weights.used.values()]
        mapped = sum((kind.widened_from or kind).size(values) for kind, values in stored)
        if self.memory.exceeded(held, mapped):
            return None
        tightest = min(self.memory.limits, key=lambda limit: limit.room - mapped * limit.counts_maps)
        return held + mapped * tightest.counts_maps


def _types_in(mix: str, family: Family, recording: Recording) -> dict[Tensor, WeightType]:
    """Those that `visum convert` would give the text model's tensors."""
    text = {name: tensor for name, tensor in recording.weights.used.items() if not name.startswith(("v.", "mm."))}
    decoder, shapes = family.decoder, {name: tensor.shape for name, tensor in text.items()}
    chosen = choose_types(MIXES[mix.lower()], shapes, decoder.unquantised, decoder.heads // decoder.kv_heads)
    return {text[name]: _TYPES[kind] for name, kind in chosen.items()}


def _existing(estimate: _Estimate, family: Family, recording: Recording) -> Iterator[tuple[str, int]]:
    """Files of the same model that fit, the largest first."""
    source, on_hub = family.source, hub_model(estimate.memory.name)
    if isinstance(source, OllamaPair):
        return
    file = source if isinstance(source, Checkpoint) else source.text
    store: Store
    if isinstance(file, CheckpointPreview | GgufPreview) and not (on_hub and isinstance(file.store, Folder)):
        store = file.store
    elif on_hub:
        from visum.checkpoint.hub_client import Commit

        store = Commit(on_hub.repo, on_hub.revision, progress=False)
    else:
        store = Folder(file.folder if isinstance(file, Checkpoint) else file.path.parent)
    sizes = {name: sum(store.files.get(part, 0) for part in part_names(name)) for name in text_models([*store.files])}

    # Headers are slow to read, so the files' sizes rule out those that cannot fit. Tables may stay mapped.
    used = recording.weights.used
    values = sum(math.prod(t.shape) for name, t in used.items() if not name.startswith(("v.", "mm.")))
    tables = sum(math.prod(t.shape) for name, t in used.items() if "token_embd" in name)
    share = 1 - tables / values if "output.weight" in used or "per_layer_token_embd.weight" in used else 1
    tower = sum(t.nbytes for name, t in used.items() if name.startswith(("v.", "mm."))) // 4
    likely = [n for n, size in sizes.items() if not estimate.memory.exceeded(int(size * share * 0.9) + tower, size)]
    projectors = [name for name in store.files if "mmproj" in name.lower()]
    for name in sorted(likely, key=sizes.__getitem__, reverse=True):
        with contextlib.suppress(ModelError):  # another model, or one that cannot run
            text = GgufPreview(store, name)
            if on_hub and (chosen := choose_pair([name, *projectors], None, need_projector=True)):
                pair = GgufPair(text, GgufPreview(store, chosen[1]))
            else:
                pair = pair_with(text, _own_projector(source))
            other = open_family(pair)
            if _same_model(family, other) and (need := estimate.need(other.record())):
                yield _spelling(store, name, on_hub.revision) if on_hub else shlex.quote(str(text.path)), need


def _own_projector(source: Checkpoint | GgufPair) -> Path | None:
    return source.mmproj.path if isinstance(source, GgufPair) and source.mmproj.path != source.text.path else None


def _same_model(one: Family, other: Family) -> bool:
    def shapes(family: Family) -> dict[str, tuple[int, ...]]:
        return {name: t.shape for name, t in family.files.tensors.items() if name.endswith(".attn_output.weight")}

    return one.name == other.name and shapes(one) == shapes(other)


def _spelling(store: Store, name: str, revision: str) -> str:
    quant = quant_of(name, [*store.files])
    return f"-hf {store.repo}:{quant}{'' if revision == 'main' else f'@{revision}'} ({name})"


def _how_to_get(name: object, family: Family, mix: str) -> str:
    source = family.source
    if isinstance(source, OllamaPair) or not (isinstance(source, Checkpoint) or _own_projector(source)):
        return f"have Ollama pull a tag of the model that ends in {mix[0].lower()}{mix[1:]}"
    if isinstance(source, Checkpoint):
        convert = f"visum convert {shlex.quote(str(name))}"
        kind = mix.lower()
        return f"add --quantize {kind}, or write a pair with `{convert} --outtype {kind}` and `{convert} --mmproj`"
    path = Path(source.text.path)
    again = " --allow-requantize" if any(tensor.type.block > 1 for tensor in source.text.tensors.values()) else ""
    files = shlex.join([path.name if hub_model(name) else str(path), f"{path.stem}-{mix}.gguf"])
    return f"download such a file, or make one with llama.cpp's `llama-quantize{again} {files} {mix}`"
