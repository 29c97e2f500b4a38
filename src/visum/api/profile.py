"""What a model is and can do, apart from its weights."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from visum.api.model import Model, backends_of, runners
from visum.backends import Backends
from visum.checkpoint.pairing import GgufPair
from visum.documents.recipes import PLAIN, choose_recipe
from visum.families.base import Family
from visum.ops.tensor import Tensor
from visum.quantising.mixes import MIXES


@dataclass(frozen=True, kw_only=True)
class Profile:
    family: str
    context: int
    format: str  # "gguf" or "safetensors"
    parameters: int  # those of the tower and the projector included
    weight_type: str  # of the text model, such as "BF16" or "Q4_K_M"
    file_bytes: int
    modified: float  # of its newest weight file, in seconds since the epoch
    backend: dict[str, str]  # by stage
    locate_tasks: tuple[str, ...]
    mainly_locates: bool
    reads_documents: bool  # it has a recipe of its own. Any other model is simply asked to transcribe a page
    reasons: bool
    calls_tools: bool
    takes_video: bool  # it was made for it. Any other gets frames as pictures

    @property
    def locates(self) -> bool:
        return bool(self.locate_tasks)


class _Traits:
    def __init__(self, name: str, family: Family) -> None:
        self.name, self.family, self._tokenizer = name, family.name, family.tokenizer

    def has_token(self, text: str) -> bool:
        return self._tokenizer.id_of(text) is not None


def profile_of(model: Model, backends: Backends | None = None) -> Profile:
    """With `backends`, as it would be on those."""
    family, backends, (encoder, decoder) = model._family, backends or backends_of(model), runners(model)
    stages = {
        "encode": encoder.graph.program,
        "positions": encoder.graph.table_resizer,
        "decode": decoder.graph.program,
    }
    files = [path.stat() for path in family.source.weight_paths()]
    tensors = family.record().weights.used
    return Profile(
        family=family.name,
        context=model.context,
        format="gguf" if family.files.is_gguf else "safetensors",
        parameters=sum(math.prod(tensor.shape) for tensor in tensors.values()),
        weight_type=_weight_type(family, tensors),
        file_bytes=sum(file.st_size for file in files),
        modified=max(file.st_mtime for file in files),
        backend={stage: backends.choose(program).name for stage, program in stages.items() if program},
        locate_tasks=model.locate_tasks,
        mainly_locates=bool(family.grounding and family.grounding.specialist),
        reads_documents=choose_recipe(_Traits(model.name, family), None) is not PLAIN,
        takes_video=family.takes_video,
        reasons=family.reasoning_markers is not None,
        calls_tools=model.calls_tools,
    )


def _weight_type(family: Family, tensors: Mapping[str, Tensor]) -> str:
    """The mix's name if it is known, and else the type that most of the decoder's layers are stored in."""
    source = family.source
    stated = source.text.metadata.values.get("general.file_type") if isinstance(source, GgufPair) else None
    if mix := family.quantised_to or next((name for name, mix in MIXES.items() if mix.file_type == stated), None):
        return mix.upper()
    values: Counter[str] = Counter()
    for name, tensor in tensors.items():
        if name.startswith("blk."):
            values[(tensor.type.widened_from or tensor.type).name] += math.prod(tensor.shape)
    return max(values, key=values.__getitem__, default="")
