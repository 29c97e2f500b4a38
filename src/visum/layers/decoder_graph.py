"""What a decoder's forward pass is recorded on: a step's ids, image rows, positions and masks."""

import numpy as np

from visum.layers.blocks import matmul
from visum.layers.graph import Graph, Node, gather
from visum.layers.rope import Rope
from visum.layers.step import Mask, Step
from visum.layers.weights import Weights
from visum.ops import program as ops
from visum.ops.program import KvSlot, Value
from visum.ops.tensor import Tensor


class DecoderGraph(Graph[Step]):
    def __init__(self, weights: Weights, width: int, image_width: int) -> None:
        super().__init__(weights)
        self.table = weights.get("token_embd.weight", None, width)
        self.ids = self.input("ids", "rows", 1, Step.ids, integer=True)
        self.image_rows = self.input(
            "image rows", "image rows", image_width, lambda s: s.joined_image_rows(image_width)
        )
        self.whole_pictures = False  # if any layer's mask has them, a step must not end inside a picture
        self._ropes: dict[Rope, Node] = {}
        self._masks: dict[Mask, Node] = {}

    def embed(self, token_scale: float = 1.0) -> Node:
        """Each token's embedding, times the scale, and the first part of each image row as it is."""
        given = self.image_rows[: self.table.shape[1]]
        return self.add(ops.Embed(self.ids.like(given.width), self.ids.value, self.table, given.value, token_scale))

    def look_up(self, table: Tensor) -> Node:
        """Each token's row of a further table. An image row counts as token 0."""
        ids = self.input("text ids", "rows", 1, lambda step: np.maximum(step.ids(), 0), integer=True)
        nothing = self.input(
            "no rows", "no rows", table.shape[1], lambda step: np.empty((0, table.shape[1]), np.float32)
        )
        return self.add(ops.Embed(ids.like(table.shape[1]), ids.value, table, nothing.value))

    def spread_image_rows(self, columns: Node) -> Node:
        """Some columns of `image_rows` at their rows of the step, with zeros at text rows."""
        return self.add(ops.Embed(self.ids.like(columns.width), self.ids.value, None, columns.value))

    def attend(
        self, queries: Node, keys: Node | None, values: Node | None, slot: KvSlot, rope: Rope, mask: Mask, scale: float
    ) -> Node:
        """Turn the queries and keys, append to the slot, and attend. Without keys, the slot is another layer's."""
        heads = queries.width // slot.key_size
        appended = (keys.value if keys else None, values.value if values else None)
        widths = [heads * slot.key_size, slot.heads * slot.key_size, slot.heads * slot.value_size]
        fits = all(x is None or x.width == width for x, width in zip((queries, keys, values), widths, strict=True))
        if not fits or heads % slot.heads or rope.size > slot.key_size or slot.window not in (None, mask.window):
            raise self.weights.damaged(f"{heads} query heads with {rope.size} rotary values do not fit {slot}")
        out, visible, rotation = queries.like(heads * slot.value_size), self._visible(mask), self._rotation(rope)
        return self.add(
            ops.CachedAttention(out, queries.value, *appended, visible, slot, scale, rotation, rope.pairing)
        )

    def output_head(self, x: Node, weight: Tensor) -> Node:
        """The logits of the rows that are wanted. Fusion drops the other rows as early as it can."""
        return matmul(gather(x, self.input("wanted", "wanted", 1, Step.wanted, integer=True)), weight)

    def finish(self, logits: Node) -> None:
        best = self.program.add(ops.Argmax(logits.like(2), logits.value))
        self.program.outputs = {"logits": logits.value, "argmax": best}

    def _rotation(self, rope: Rope) -> Value:
        if rope not in self._ropes:
            name = f"rotation {len(self._ropes)}"
            self._ropes[rope] = self.input(name, "rows", rope.size, lambda step: rope.rotation(step.positions()))
        return self._ropes[rope].value

    def _visible(self, mask: Mask) -> Value:
        self.whole_pictures |= mask.whole_pictures
        if mask not in self._masks:
            name = f"visible {len(self._masks)}"
            self._masks[mask] = self.input(name, "rows", 3, lambda step: step.visible(mask), integer=True)
        return self._masks[mask].value
