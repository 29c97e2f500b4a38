"""What a model is and can do, apart from its weights."""

from dataclasses import dataclass

from visum.api.model import Model, backends_of, runners
from visum.backends import Backends
from visum.documents.recipes import PLAIN, choose_recipe
from visum.families.base import Family


@dataclass(frozen=True, kw_only=True)
class Profile:
    family: str
    context: int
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
    return Profile(
        family=family.name,
        context=model.context,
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
