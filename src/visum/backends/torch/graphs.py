"""Short steps run from fixed buffers, so that CUDA can replay each shape of step as one graph."""

import warnings
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

import torch

from visum.backends.torch.interpreter import Computation, Operands, Results
from visum.backends.torch.pages import DeviceAllocator
from visum.ops.backend import complete

_MOST_SHAPES = 64  # each keeps its buffers and its logits


@dataclass
class _Step:
    buffers: Operands
    captured: tuple[torch.cuda.CUDAGraph, Results] | None = None


class StaticSteps:
    def __init__(self, allocator: DeviceAllocator, compute: Callable[[Operands], Computation]) -> None:
        self._allocator, self._compute = allocator, compute
        self._device = allocator.device
        self._steps: OrderedDict[tuple[torch.Size, ...], _Step] = OrderedDict()
        self._moves = allocator.moves

    def run(self, operands: Operands) -> Computation:
        """The results last until the next run."""
        step = self._step_for(operands)
        for buffer, tensor in zip(step.buffers.tensors(), operands.tensors(), strict=True):
            buffer.copy_(tensor, non_blocking=self._device.is_cuda)
        if step.captured is None and self._device.captures:
            self._capture(step)
        if step.captured is None:
            return (yield from self._compute(step.buffers))
        graph, results = step.captured
        graph.replay()
        return results

    def _step_for(self, operands: Operands) -> _Step:
        if self._moves != self._allocator.moves:
            self._steps.clear()
            self._moves = self._allocator.moves
        shapes = tuple(tensor.shape for tensor in operands.tensors())
        if shapes not in self._steps:
            if len(self._steps) == _MOST_SHAPES:
                self._steps.popitem(last=False)
            self._steps[shapes] = _Step(operands.converted(lambda x: torch.empty_like(x, device=self._device.place)))
        self._steps.move_to_end(shapes)
        return self._steps[shapes]

    def _capture(self, step: _Step) -> None:
        complete(self._compute(step.buffers))  # cuBLAS and the kernels set themselves up on first use, outside a graph
        self._device.wait()
        # Graphs can share working memory, because each one's results are copied out before another runs.
        memory = next((other.captured[0].pool() for other in self._steps.values() if other.captured), None)
        try:
            # Not `torch.cuda.graph`, which empties the allocator's cache and leaves its stream current on failure.
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(pool=memory, capture_error_mode="thread_local")  # other threads may go on using CUDA
            try:
                results = complete(self._compute(step.buffers))
            finally:
                graph.capture_end()
        except RuntimeError as fault:
            self._device.captures = False
            cause = str(fault).partition("\n")[0]
            message = f"capturing a CUDA graph failed ({cause}). Decoding goes on without new graphs, more slowly."
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        else:
            step.captured = graph, results
