"""Attention through PyTorch's fused kernels."""

from collections.abc import Generator
from typing import TypeAlias

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_efficient_attention
from torch.nn.functional import scaled_dot_product_attention

from visum.backends.torch.batches import SHORT_SPAN, Batch
from visum.backends.torch.device import Device

# A computation that yields the multiply-adds of each piece as it issues it.
Pieces: TypeAlias = Generator[float, None, Tensor]


def attend(device: Device, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float) -> Pieces:
    """Operands are [batch, heads, rows, size], with equally many heads.

    Where no fused kernel fits, PyTorch silently holds all the scores. The queries then go in blocks.
    """
    batch, heads, rows, size = queries.shape
    scores_per_row = batch * heads * keys.shape[2]
    fused = device.is_cuda and can_use_efficient_attention(SDPAParams(queries, keys, values, mask, 0.0, False, False))
    block = rows if fused else max(1, device.sizes.scores // scores_per_row)
    parts = []
    for first in range(0, rows, block):
        part = slice(first, first + block)
        part_mask = None if mask is None else mask[:, :, part]
        parts.append(scaled_dot_product_attention(queries[:, :, part], keys, values, part_mask, scale=scale))
        yield 2 * size * scores_per_row * parts[-1].shape[2]
    return join(parts, 2)


class CacheReader:
    """Attention of one batch to its pages. The mask is built once, for all the layers.

    On CUDA the flash kernel takes no mask, and the memory-efficient one has not always taken grouped queries. A short
    span's query heads therefore become rows of their KV head, and a long span, whose mask is large, repeats its keys.
    """

    def __init__(self, device: Device, batch: Batch, slots: int, group: int) -> None:
        self._device, self._batch, self._group = device, batch, group
        self._folded = batch.limits.shape[1] <= SHORT_SPAN
        slot = torch.arange(slots, device=device.place)
        unseen = (slot >= batch.limits[..., None]) | (slot == batch.hidden[..., None])
        mask = torch.zeros_like(unseen, dtype=device.dtype).masked_fill_(unseen, -torch.inf)[:, None]
        self._mask = mask.repeat(1, 1, group, 1) if self._folded else mask

    def read(self, queries: Tensor, layer: Tensor, scale: float) -> Pieces:
        """From queries [rows, heads, size] and a layer of the pool to [rows, heads * size]."""
        queries = self._batch.spread(queries).transpose(1, 2)
        spans, heads, depth, size = queries.shape
        cache = layer.index_select(0, self._batch.pages.flatten()).view(spans, -1, *layer.shape[2:]).transpose(1, 2)
        if self._folded:
            queries = queries.reshape(spans, -1, self._group * depth, size)
        else:
            cache = cache[:, :, None].expand(-1, -1, self._group, -1, -1).flatten(1, 2)
        keys, values = cache.chunk(2, dim=1)
        mixed = yield from attend(self._device, queries, keys, values, self._mask, scale)
        return self._batch.collect(mixed.reshape(spans, heads, depth, size).transpose(1, 2).flatten(2))


def join(parts: list[Tensor], dim: int = 0) -> Tensor:
    """`torch.cat`, without its copy of a lone part."""
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)
