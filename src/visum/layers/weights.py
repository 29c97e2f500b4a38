"""A model's tensors under their GGUF names, checked against the shapes that its configuration implies."""

from collections.abc import Mapping
from typing import Any

from visum.errors import ModelError
from visum.ops.program import Linear, Normalisation, Program, Value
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
            raise self._damaged(f"it has no tensor for {name}")
        fits = len(shape) == len(tensor.shape) and all(
            size > 0 and wanted in (None, size) for wanted, size in zip(shape, tensor.shape, strict=True)
        )
        if not fits:
            wanted = " x ".join("any" if size is None else str(size) for size in shape)
            raise self._damaged(f"{name} is {' x '.join(map(str, tensor.shape))}, and its settings call for {wanted}")
        self.used[name] = tensor
        return tensor

    def layer_norm(self, name: str, width: int, eps: float) -> Normalisation:
        return Normalisation(self.get(f"{name}.weight", width), self.get(f"{name}.bias", width), eps)

    def rms_norm(self, name: str, width: int, eps: float) -> Normalisation:
        return Normalisation(self.get(f"{name}.weight", width), None, eps)

    def linear(
        self, program: Program, x: Value, outputs: Mapping[str, int | None], *, biased: bool = False, **options: Any
    ) -> Value:
        """Record one Linear over the named layers. Biases that the file has are used even if not `biased`."""
        if options.get("gated"):
            outputs = dict.fromkeys(outputs, self.get(f"{next(iter(outputs))}.weight", None, x.width).shape[0])
        weights = tuple(self.get(f"{name}.weight", size, x.width) for name, size in outputs.items())
        biases: tuple[Tensor, ...] = ()
        if biased or any(f"{name}.bias" in self for name in outputs):
            biases = tuple(self.get(f"{name}.bias", w.shape[0]) for name, w in zip(outputs, weights, strict=True))
        width = weights[0].shape[0] if options.get("gated") else sum(weight.shape[0] for weight in weights)
        return program.add(Linear(Value(x.rows, width), x, weights, biases, **options))

    def _damaged(self, cause: str) -> ModelError:
        return ModelError(f"{self.origin} is damaged or of an unsupported kind: {cause}. Download or convert it again.")
