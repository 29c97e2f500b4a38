"""From a tower's hidden states to the decoder's image rows."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from visum.architectures.tower import activation_key
from visum.checkpoint.key_table import KeyTable, key
from visum.layers.blocks import activate, layer_norm, linear
from visum.layers.encoder_graph import EncoderGraph
from visum.layers.graph import Node, concat
from visum.ops.program import Activation

MERGE_KEY = "projector.scale_factor"


@dataclass(frozen=True, kw_only=True)
class Projector(KeyTable, ABC):
    section = "top"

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
