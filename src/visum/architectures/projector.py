"""From a tower's hidden states to the decoder's image rows."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from visum.architectures.tower import activation_key
from visum.checkpoint.key_table import KeyTable, Reading, key
from visum.checkpoint.model_files import Section
from visum.layers.blocks import activate, layer_norm, linear, matmul, rms_norm
from visum.layers.encoder_graph import EncoderGraph
from visum.layers.graph import Node, concat
from visum.ops.program import Activation
from visum.ops.tensor import Tensor

MERGE_KEY = "projector.scale_factor"
_MERGE_KEYS = ("spatial_merge_size", MERGE_KEY)


@dataclass(frozen=True, kw_only=True)
class Projector(KeyTable, ABC):
    section: ClassVar[Section] = "top"

    merge: int = key(None, MERGE_KEY, 1)  # each merge x merge block of patches becomes one row

    @abstractmethod
    def forward(self, graph: EncoderGraph, states: Sequence[Node], width: int) -> Node:
        """`width` is the decoder's. A wider result holds further features, for a decoder that takes them."""


@dataclass(frozen=True, kw_only=True)
class MlpProjector(Projector):
    """Join the states and each block's patches, perhaps norm them, and apply one linear layer or several."""

    layers: tuple[str, ...] = ("mm.0", "mm.2")
    activation: Activation = activation_key("projector_hidden_act", "projector", "gelu")  # between the layers
    norm_eps: float | None = None  # of a LayerNorm over the joined row, if there is one
    biased: bool = True

    def forward(self, graph: EncoderGraph, states: Sequence[Node], width: int) -> Node:
        x = graph.merge(concat(*states), self.merge)
        if self.norm_eps is not None:
            x = layer_norm(x, "mm.input_norm", self.norm_eps)
        for name in self.layers[:-1]:
            x = activate(linear(x, name, bias=self.biased), self.activation)
        return linear(x, self.layers[-1], width, bias=self.biased)


def _gguf_merge(reading: Reading) -> int:
    """Two keys mean the same, and some files have neither."""
    stated = [reading.settings.integer(name) for name in _MERGE_KEYS if name in reading.settings]
    return stated[0] if stated else reading.settings.integer(MERGE_KEY, 2)


@dataclass(frozen=True, kw_only=True)
class MergerProjector(Projector):
    """Norm each patch, join a block's patches, and apply two linear layers with an exact GELU between them."""

    section: ClassVar[Section] = "vision"

    merge: int = key(
        "spatial_merge_size", _gguf_merge, 2, write=lambda merger: dict.fromkeys(_MERGE_KEYS, merger.merge)
    )
    norm: str = "mm.input_norm"
    eps: float = 1e-5
    centred: bool = True  # LayerNorm, not RMSNorm
    layers: tuple[str, str] = ("mm.1", "mm.2")

    def forward(self, graph: EncoderGraph, states: Sequence[Node], width: int) -> Node:
        normed = (
            layer_norm(states[0], self.norm, self.eps) if self.centred else rms_norm(states[0], self.norm, self.eps)
        )
        return self.project(graph.merge(normed, self.merge), *self.layers, width)

    def project(self, x: Node, first: str, second: str, width: int) -> Node:
        return linear(activate(linear(x, first, bias=True), "gelu"), second, width, bias=True)

    def convolve(self, graph: EncoderGraph, x: Node, kernel: Tensor, bias: Tensor | None = None) -> Node:
        """One row from each block, by a kernel whose inputs are in (channel, y, x) order."""
        inputs = x.width * self.merge**2
        patch_by_patch = np.arange(inputs, dtype=np.int32).reshape(x.width, -1).T.ravel()
        return matmul(
            graph.merge(x, self.merge), kernel.reshape(kernel.shape[0], inputs).take_columns(patch_by_patch), bias
        )
