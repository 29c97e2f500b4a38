"""Pairing a GGUF text model with its projector (mmproj) file. Files are told apart by content, never by name."""

from dataclasses import dataclass
from pathlib import Path

from visum.checkpoint.gguf_file import GgufFile, gguf_files, part_names, peek_architecture
from visum.errors import ModelError

_PROJECTOR = "clip"


@dataclass(frozen=True)
class GgufPair:
    text: GgufFile
    mmproj: GgufFile

    @property
    def projector_type(self) -> object:
        """A file that has an audio projector too names each one's type apart."""
        metadata = self.mmproj.metadata.values
        return metadata.get("clip.projector_type", metadata.get("clip.vision.projector_type"))

    def weight_paths(self) -> list[Path]:
        return [file.path.with_name(name) for file in (self.text, self.mmproj) for name in part_names(file.path.name)]


def open_pair(model: Path, mmproj: Path | None) -> GgufPair:
    return pair_with(GgufFile(model), mmproj)


def pair_with(text: GgufFile, mmproj: Path | None) -> GgufPair:
    model = text.path
    projector = None if mmproj is None else GgufFile(mmproj)
    if text.architecture == _PROJECTOR:
        if projector is not None and projector.architecture != _PROJECTOR:
            raise ModelError(
                f"{model} is the projector and {mmproj} is the text model: the two are swapped. Swap them."
            )
        raise ModelError(f"{model}: this is a projector file. Give it as --mmproj, and the text model as -m.")
    if holds_tower(text):
        from visum.checkpoint.ollama_layouts import split_file

        text, own = split_file(text)
        if projector is None or projector.path.resolve() == model.resolve():
            return GgufPair(text, own)
    if projector is None:
        return GgufPair(text, _find_projector(text))
    if projector.architecture != _PROJECTOR:
        raise ModelError(
            f"{model} and {mmproj} are both text models. Give the model's projector file as --mmproj; "
            "its name usually contains 'mmproj'."
        )
    if _output_width(projector) not in (None, _width(text)):  # the family reports a kind of projector unknown here
        raise ModelError(
            f"{model} and {mmproj} do not belong together: the text model's width is {_width(text)} and the "
            f"projector's is {_output_width(projector)}. Use the mmproj file that was published with this model."
        )
    return GgufPair(text, projector)


def holds_tower(text: GgufFile) -> bool:
    """Ollama's own files hold both parts."""
    return any(name.startswith("v.") for name in text.tensors)


def find_text_model(folder: Path) -> Path:
    architectures, unreadable = _scan(folder)
    models = [path for path, architecture in architectures.items() if architecture != _PROJECTOR]
    if len(models) == 1:
        return models[0]
    if models:
        names = ", ".join(path.name for path in models)
        raise ModelError(f"{folder}: the folder holds several GGUF models ({names}). Name one of them.")
    if unreadable:
        raise unreadable[0]
    raise ModelError(f"{folder}: the folder holds no config.json and no GGUF text model. Name the model's own folder.")


def _find_projector(text: GgufFile) -> GgufFile:
    width = _width(text)
    architectures, unreadable = _scan(text.path.parent)
    projectors = []
    for path in (path for path, architecture in architectures.items() if architecture == _PROJECTOR):
        try:
            projectors.append(GgufFile(path))
        except ModelError as error:
            unreadable.append(error)
    matches = [projector for projector in projectors if _output_width(projector) == width]
    if len(matches) == 1:
        return matches[0]
    if matches:
        names = ", ".join(projector.path.name for projector in matches)
        raise ModelError(f"{text.path}: several projector files beside it fit ({names}). Choose one with --mmproj.")
    others = ", ".join(f"{other.path.name} has width {_output_width(other) or 'unknown'}" for other in projectors)
    raise ModelError(
        f"{text.path}: no projector file of width {width} lies beside it{f' ({others})' if others else ''}. "
        "Give the model's mmproj file with --mmproj." + "".join(f" Skipped {error}" for error in unreadable)
    )


def _scan(folder: Path) -> tuple[dict[Path, str], list[ModelError]]:
    """The architecture of each GGUF model in a folder, and the errors of those that cannot be read."""
    try:
        paths = gguf_files(folder)
    except OSError as error:
        raise ModelError(f"{folder}: cannot be listed ({error.strerror}). Name both files, with --mmproj.") from error
    architectures, unreadable = {}, []
    for path in {path.resolve(): path for path in paths}.values():  # a link and its target count once
        try:
            if architecture := peek_architecture(path):
                architectures[path] = architecture
        except ModelError as error:
            unreadable.append(error)
    return architectures, unreadable


def _width(text: GgufFile) -> int:
    return text.metadata.integer(f"{text.architecture}.embedding_length")


def _output_width(projector: GgufFile) -> int | None:
    """The oldest projector type's files state the tower's own projection, which is not used."""
    metadata = projector.metadata.values
    if metadata.get("clip.projector_type", "mlp") == "mlp" and "mm.2.weight" in projector.tensors:
        return projector.tensors["mm.2.weight"].shape[0]
    width = metadata.get("clip.vision.projection_dim")
    return width if isinstance(width, int) and width else None
