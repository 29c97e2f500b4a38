"""Watching a tower of transformers. Its parts are found by their kind, so no family needs a line here."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import nn

from visum.ops.tensor import Floats
from visum.verify.trace import sketch


class _Reached(Exception):
    """Ends a pass that has shown what was wanted."""


class WatchedTower:
    """Sketches have a row for each row of the flattened batch, in the order in which the tower was given them."""

    def __init__(self, tower: nn.Module, forward: Callable[[], object]) -> None:
        """`forward` runs a pass that reaches the tower."""
        modules = list(tower.modules())
        self._forward = forward
        self._blocks = max((module for module in modules if isinstance(module, nn.ModuleList)), key=len)
        self._patch_embedding = next(m for m in modules if isinstance(m, nn.Conv2d | nn.Conv3d | nn.Linear))
        self._norms = [module for module in modules if type(module).__name__.endswith("Norm")]
        self._positions = self._probe(torch.zeros_like)
        self._order = self._find_order()

    def positions(self) -> Floats | None:
        """What is added to the patch embeddings, if anything is. A class token's row includes its vector."""
        return self._sketch(self._positions) if self._positions.any() else None

    @contextmanager
    def watch(self) -> Iterator[list[Floats]]:
        """Gives a list, which a pass fills with the first block's input and each block's output."""
        states: list[Floats] = []

        def note(state: Any) -> None:
            states.append(self._sketch(_flat(state[0] if isinstance(state, tuple) else state)))

        with ExitStack() as hooks:
            hooks.enter_context(self._blocks[0].register_forward_pre_hook(lambda _, inputs: note(inputs)))
            for block in self._blocks:
                hooks.enter_context(block.register_forward_hook(lambda _, inputs, output: note(output)))
            yield states

    def _sketch(self, rows: Floats) -> Floats:
        ordered: Floats = sketch(rows)[self._order]
        return ordered

    def _find_order(self) -> Any:
        """A tower with windows sorts its rows by window. Patches that hold their own number show where each went."""

        def numbered(output: torch.Tensor) -> torch.Tensor:
            return torch.zeros_like(output) + torch.arange(len(output)).reshape(-1, *[1] * (output.ndim - 1))

        numbers = np.rint(self._probe(numbered)[:, 0] - self._positions[:, 0])
        return np.argsort(numbers) if np.array_equal(np.sort(numbers), np.arange(len(numbers))) else slice(None)

    def _probe(self, replace: Callable[[torch.Tensor], torch.Tensor]) -> Floats:
        """What reaches the first norm or block, when the patch embeddings are replaced."""
        reached = []

        def stop(_: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
            reached.append(_flat(inputs[0]))
            raise _Reached

        with ExitStack() as hooks, suppress(_Reached):
            hooks.enter_context(self._patch_embedding.register_forward_hook(lambda _, inputs, output: replace(output)))
            for module in (*self._norms, self._blocks[0]):
                hooks.enter_context(module.register_forward_pre_hook(stop))
            self._forward()
        return reached[0]


def _flat(batch: torch.Tensor) -> Floats:
    return batch.reshape(-1, batch.shape[-1]).numpy()
