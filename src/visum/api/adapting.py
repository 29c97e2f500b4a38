"""A model with LoRA adapters merged into its weights."""

import copy
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from visum.adapters.changes import WRONG_BASE, Adapter, added, in_float32
from visum.checkpoint.folder import Checkpoint
from visum.checkpoint.tensor_names import rename, without_wrappers
from visum.errors import ModelError
from visum.families.base import Family
from visum.ops.tensor import Tensor
from visum.ops.weight_types import F32

_TABLE, _HEAD = "token_embd.weight", "output.weight"
_EXPERT = re.compile(r"\.experts\.\d+\.")


def adapt(family: Family, adapters: Sequence[Adapter]) -> Family:
    """Either kind of adapter fits either kind of model. `family` is not to be used afterwards."""
    if isinstance(family.source, Checkpoint) and (peft := [a for a in adapters if a.architecture is None]):
        family = type(family).load(_adapted_checkpoint(family, family.source, peft))
        adapters = [adapter for adapter in adapters if adapter.architecture is not None]
    adapters = [_in_gguf_layout(family, adapter) for adapter in adapters]
    tensors = family.files.tensors
    if family.decoder.tied and _TABLE in tensors and _touch_vocabulary(adapters, lambda name: name):
        tensors[_HEAD], family.decoder = tensors[_TABLE], replace(family.decoder, tied=False)
    _merge(tensors, adapters, lambda name: name)
    return family


def _touch_vocabulary(adapters: Sequence[Adapter], gguf_name: Callable[[str], str]) -> bool:
    """PEFT adapts a table and the head that is tied to it each on its own, so they must part."""
    return any(gguf_name(name) in (_TABLE, _HEAD) for a in adapters for name in (*a.deltas, *a.replacements))


def _names(family: Family) -> dict[str, str]:
    return {**family.decoder.tensor_names, **family.tensor_names}


def _adapted_checkpoint(family: Family, checkpoint: Checkpoint, adapters: Sequence[Adapter]) -> Checkpoint:
    """Modules are matched by their GGUF names, since their own depend on the version of transformers."""
    names, tensors = _names(family), dict(checkpoint.tensors)
    any_tensor = next(iter(tensors.values()))

    def gguf_name(name: str) -> str:
        return without_wrappers(*rename({name: any_tensor}, names))

    own_names = {gguf_name(name): name for name in reversed(tensors)}
    if family.decoder.tied and _TABLE in own_names and _touch_vocabulary(adapters, gguf_name):
        own_names[_HEAD] = next(f"{module}.weight" for module, target in names.items() if target == "output")
        tensors[own_names[_HEAD]] = tensors[own_names[_TABLE]]
    _merge(tensors, adapters, lambda name: name if name in tensors else own_names.get(gguf_name(name), name))
    _match_experts(tensors)
    adapted = copy.copy(checkpoint)
    adapted.tensors = tensors
    return adapted


def _match_experts(tensors: dict[str, Tensor]) -> None:
    """Experts that are stored apart get stacked, so the unchanged ones of a stack must become float32 too."""
    stacks = {name: _EXPERT.sub(".", name) for name in tensors if _EXPERT.search(name)}
    changed = {stack for name, stack in stacks.items() if tensors[name].type == F32}
    tensors |= {n: in_float32(tensors[n]) for n, stack in stacks.items() if stack in changed and tensors[n].type != F32}


def _in_gguf_layout(family: Family, adapter: Adapter) -> Adapter:
    if adapter.architecture not in (None, family.decoder.architecture):
        raise ModelError(
            f"{adapter.path}: the adapter is for a {adapter.architecture} model, and this one is "
            f"{family.decoder.architecture}. {WRONG_BASE}"
        )
    if adapter.architecture:
        return adapter

    def unused(name: str) -> bool:
        """Where a tower's last block is not run, as in LLaVA, converters drop it. PEFT adapts it all the same."""
        return name.startswith(f"v.blk.{family.tower.layers}.") or any(part.is_inert(name) for part in family.parts)

    def laid_out(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """What the layout does to a matrix is linear, so it can be done to a change of one too."""
        renamed = rename(tensors, _names(family))
        for part in family.parts:
            part.to_gguf_layout(renamed)
        return {name: tensor for name, tensor in renamed.items() if name in family.files.tensors or not unused(name)}

    return replace(adapter, deltas=laid_out(adapter.deltas), replacements=laid_out(adapter.replacements))


def _merge(tensors: dict[str, Tensor], adapters: Sequence[Adapter], find: Callable[[str], str]) -> None:
    def target(adapter: Adapter, name: str, change: Tensor) -> str:
        if (found := find(name)) not in tensors:
            raise ModelError(f"{adapter.path}: the adapter changes {name[:200]}, which the model lacks. {WRONG_BASE}")
        if (shape := tensors[found].shape) != change.shape:
            raise ModelError(
                f"{adapter.path}: {name[:200]} is {' x '.join(map(str, change.shape))} in the adapter and "
                f"{' x '.join(map(str, shape))} in the model. {WRONG_BASE} If the vocabulary was enlarged for the "
                "training, merge the adapter with PEFT's merge_and_unload."
            )
        return found

    for adapter in adapters:
        for name, tensor in adapter.replacements.items():
            tensors[target(adapter, name, tensor)] = tensor
    for adapter in adapters:
        for name, delta in adapter.deltas.items():
            found = target(adapter, name, delta)
            tensors[found] = added(tensors[found], delta)
