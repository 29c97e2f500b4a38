"""Attention through PyTorch's fused kernels."""

from collections.abc import Generator
from typing import TypeAlias

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_efficient_attention
from torch.nn.functional import scaled_dot_product_attention

from visum.backends.torch.batches import SHORT_SPAN, Batch, PageTable
from visum.backends.torch.device import Device
from visum.backends.torch.pages import PAGE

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
        yield (size + values.shape[3]) * scores_per_row * parts[-1].shape[2]
    return join(parts, 2)


class PagedAttention:
    """Attention of one batch to its pages. The mask is built once, for all the layers that share it.

    On CUDA the flash kernel takes no mask, and the memory-efficient one has not always taken grouped queries. A short
    span's query heads therefore become rows of their KV head, and a long span, whose mask is large, repeats its keys.
    """

    def __init__(self, device: Device, batch: Batch, table: PageTable, group: int) -> None:
        """`group` query heads read each KV head."""
        self._device, self._batch, self._table, self._group = device, batch, table, group
        self._folded = table.visible.shape[1] <= SHORT_SPAN
        positions = torch.arange(table.pages.shape[1] * PAGE, device=device.place)
        first, end, hidden = table.visible.chunk(3, dim=2)
        unseen = (positions < first) | (positions >= end) | (positions == hidden)
        mask = torch.zeros_like(unseen, dtype=device.dtype).masked_fill_(unseen, -torch.inf)[:, None]
        self._mask = mask.repeat(1, 1, group, 1) if self._folded else mask

    def append(self, entries: Tensor, layer: Tensor) -> None:
        """Write [rows, KV heads, key and then value] to a layer of the pool."""
        layer.flatten(0, 1).index_fill_(0, self._table.stale, 0)[self._table.locations] = entries

    def read(self, queries: Tensor, layer: Tensor, scale: float) -> Pieces:
        """From queries [rows, heads, key size] and a layer of the pool to [rows, heads * value size]."""
        queries = self._batch.spread(queries).transpose(1, 2)
        spans, heads, depth, size = queries.shape
        cache = layer.index_select(0, self._table.pages.flatten()).view(spans, -1, *layer.shape[2:]).transpose(1, 2)
        if self._folded:
            queries = queries.reshape(spans, -1, self._group * depth, size)
        else:
            cache = repeat_heads(cache, self._group)
        mixed = yield from attend(self._device, queries, cache[..., :size], cache[..., size:], self._mask, scale)
        return self._batch.collect(mixed.reshape(spans, heads, depth, -1).transpose(1, 2).flatten(2))


def repeat_heads(heads: Tensor, times: int) -> Tensor:
    """Of [batch, heads, rows, size]."""
    return heads[:, :, None].expand(-1, -1, times, -1, -1).flatten(1, 2)


def join(parts: list[Tensor], dim: int = 0) -> Tensor:
    """`torch.cat`, without its copy of a lone part."""
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)
