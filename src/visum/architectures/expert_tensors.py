"""Experts in checkpoints, which store them in three ways, as GGUF's stacks of [experts, outputs, inputs]."""

import re
from collections import defaultdict
from functools import partial

from visum.checkpoint.tensor_names import layer_names
from visum.layers.experts import split_gate_and_up
from visum.ops.tensor import Tensor

_PARTS = ("gate", "up", "down")
TENSOR_NAMES = layer_names(
    "layers",
    "blk",
    {
        "mlp.gate": "ffn_gate_inp",
        "mlp.experts.gate_up_proj": "ffn_gate_up_exps.weight",
        "mlp.experts.down_proj": "ffn_down_exps.weight",
        **{f"mlp.experts.E.{part}_proj": f"ffn_{part}_exps.E" for part in _PARTS},
        **{f"mlp.shared_expert{s}.{part}_proj": f"ffn_{part}_shexp" for part in _PARTS for s in ("", "s")},
    },
)
ROUTERS = r".*ffn_gate_inp\w*\.weight"  # they stay in float32
_ONE_EXPERT = re.compile(r"(blk\.\d+\.ffn_\w+_exps)\.(\d+)\.weight")


def stack_experts(tensors: dict[str, Tensor], width: int) -> None:
    """Nothing is read yet. Tensors that do not fit are left as they are, to be refused by name."""
    singles: defaultdict[str, dict[int, str]] = defaultdict(dict)
    for match in filter(None, map(_ONE_EXPERT.fullmatch, tensors)):
        singles[match[1]][int(match[2])] = match[0]
    for stack, names in singles.items():
        if (
            names.keys() == set(range(len(names)))
            and len({(tensors[n].shape, tensors[n].type) for n in names.values()}) == 1
        ):
            tensors[f"{stack}.weight"] = Tensor.stack([tensors.pop(names[expert]) for expert in sorted(names)])

    for name in [name for name in tensors if name.endswith("ffn_gate_up_exps.weight")]:
        gate, up, down = (name.replace("gate_up", part) for part in _PARTS)
        if down not in tensors or not len(tensors[name].shape) == len(tensors[down].shape) == 3:
            continue
        joined = tensors.pop(name)
        if joined.shape[2] == tensors[down].shape[1] == width:
            tensors[gate], tensors[up] = split_gate_and_up(joined)
            continue
        hidden = joined.shape[2] // 2  # Qwen3-VL publishes [experts, inputs, outputs]
        for target, columns in ((gate, slice(hidden)), (up, slice(hidden, 2 * hidden))):
            tensors[target] = joined.map_entries(partial(_transposed, columns=columns), (hidden, joined.shape[1]))
        tensors[down] = tensors[down].map_entries(Tensor.transposed, tensors[down].shape[:0:-1])


def _transposed(matrix: Tensor, columns: slice) -> Tensor:
    return matrix.take_columns(columns).transposed()
