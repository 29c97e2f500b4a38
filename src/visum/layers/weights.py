"""A model's tensors under their GGUF names, checked against the shapes that its configuration implies."""

from collections.abc import Mapping

from visum.errors import ModelError
from visum.ops.tensor import Tensor


class Weights:
    def __init__(self, tensors: Mapping[str, Tensor], origin: str) -> None:
        self.tensors = dict(tensors)
        self.origin = origin
        self.used: dict[str, Tensor] = {}

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def get(self, name: str, *shape: int | None) -> Tensor:
        """The named tensor. None in `shape` stands for any size."""
        tensor = self.tensors.get(name)
        if tensor is None:
            raise self.damaged(f"it has no tensor for {name}")
        fits = len(shape) == len(tensor.shape) and all(
            size > 0 and wanted in (None, size) for wanted, size in zip(shape, tensor.shape, strict=True)
        )
        if not fits:
            wanted = " x ".join("any" if size is None else str(size) for size in shape)
            raise self.damaged(f"{name} is {' x '.join(map(str, tensor.shape))}, and its settings call for {wanted}")
        self.used[name] = tensor
        return tensor

    def damaged(self, cause: str) -> ModelError:
        return ModelError(f"{self.origin} is damaged or of an unsupported kind: {cause}. Download or convert it again.")
