"""Fusion changes how much work a program is, and never its results."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from backends.harness import Case, Recorder, random_matrix, run_case
from backends.native import backend
from backends.op_cases import case, llama_layer

from visum.backends.numpy import NumpyBackend
from visum.ops import program as ops
from visum.ops.fusion import fuse

SEEDS = range(160)
WIDTH = 8


def random_case(seed):
    """Most ops read the latest values, so that there are chains to fuse. Some values have several readers."""
    rng = np.random.default_rng(seed)
    record = Recorder(rng)
    ids, given = record.input("ids", "rows", 1, integer=True), record.input("given", "rows", WIDTH)
    values = [given, record.Embed(ids, random_matrix(rng, "F32", 8, WIDTH), given, width=WIDTH)]

    def pick():
        return values[-min(rng.geometric(0.65), len(values))]

    def linear(x=None):
        return record.linear(x or pick(), WIDTH, bias=rng.random() < 0.5)

    def activate(x):
        return record.Activate(x, str(rng.choice(["silu", "tanh", "sigmoid"])))

    def either_way(op, x, y):
        return op(x, y) if rng.random() < 0.5 else op(y, x)

    def maybe(step, x):
        return step(x) if rng.random() < 0.6 else x

    def gated():
        x = pick()
        return either_way(record.Multiply, maybe(activate, linear(x)), linear(x))

    def attention():
        x = pick()
        normed = [maybe(lambda y: record.norm(y, size=int(rng.choice([4, 8]))), linear(x)) for _ in range(2)]
        return record.cached_attention(*normed, linear(x), ops.KvSlot(2, 4, 4))

    makers = [
        *(linear, linear, linear, gated, attention),
        lambda: activate(pick()),
        lambda: record.Scale(pick(), float(rng.choice([0.5, -1.5]))),
        lambda: record.norm(pick(), str(rng.choice(["rms", "layer"])), int(rng.choice([4, 8, 8]))),
        lambda: either_way(record.Add, values[-1], values[rng.integers(len(values))]),
        lambda: either_way(record.Multiply, values[-1], values[rng.integers(len(values))]),
        lambda: (record.Add, record.Multiply)[rng.integers(2)](pick(), record.constant(WIDTH)),
        lambda: (record.Add, record.Multiply)[rng.integers(2)](pick(), record.Slice(pick(), 3, width=1)),
        lambda: record.Slice(record.concat(pick(), pick()), 3, width=WIDTH),
        lambda: record.conv(pick(), 3),
        lambda: record.Clamp(pick(), -1.0, 1.0),
    ]
    for _ in range(rng.integers(3, 14)):
        values.append(makers[rng.integers(len(makers))]())
    outputs = list(dict.fromkeys([values[-1], values[rng.integers(2, len(values))]][: rng.integers(1, 3)]))
    wanted = record.input("wanted", "wanted", 1, integer=True)
    if rng.random() < 0.6:  # as many rows as there were, so that any outputs can lie side by side
        outputs[0] = maybe(linear, record.Gather(outputs[0], wanted, rows="wanted"))
    steps = record.steps([[("a", 4), ("b", 1)], [("b", 3), ("a", 2)]])
    for step in steps:
        step.inputs.update(ids=np.int32([[0], [-2], [7], [3], [-1]]), wanted=np.int32([[4], [0], [0], [3], [1]]))
    return Case(record.output(*outputs), steps, None)


def assert_near(result, expected, seed, tolerance):
    np.testing.assert_allclose(
        result, expected, atol=tolerance * max(1, np.abs(expected).max()), err_msg=f"seed {seed}"
    )


def test_random_programs_keep_their_results():
    fused_attributes = Counter()
    for seed in SEEDS:
        original = random_case(seed)
        fused = replace(original, program=fuse(original.program))
        assert_near(run_case(NumpyBackend(), fused), run_case(NumpyBackend(), original), seed, 1e-4)
        for op in fused.program.ops:
            fused_attributes.update(
                f"{type(op).__name__}.{name}" for name, entry in vars(op).items() if entry not in (None, False)
            )
    assert all(
        fused_attributes[name]
        for name in (
            *("Linear.norm", "Linear.activation", "Linear.gated", "Linear.residual", "Norm.residual"),
            *("CachedAttention.query_norm", "CachedAttention.key_norm"),
            *("CausalConv.input_gate", "CausalConv.activation", "CausalConv.output_gate"),
        )
    ), fused_attributes


@pytest.mark.parametrize("name", ["cpu", "torch"])
def test_random_programs_give_numpys_results_on_the_back_ends_that_fuse(name):
    """On the CPU this also tries how values share buffers."""
    if name == "torch":
        pytest.importorskip("torch", reason="the torch back end needs the gpu extra")
        from visum.backends.torch import TorchBackend
    fusing = TorchBackend("exact", 1, "cpu") if name == "torch" else backend("portable", "exact", 1)
    for seed in SEEDS[:: 8 if name == "torch" else 2]:
        original = random_case(seed)
        assert_near(run_case(fusing, original), run_case(NumpyBackend(), original), seed, 1e-3)


def test_a_llama_layer_is_five_ops():
    record = Recorder(np.random.default_rng(0))
    program = record.output(llama_layer(record, record.input("x", "rows", 64), record.input("rotation", "rows", 16)))
    kinds = [type(op) for op in fuse(program).ops if type(op) is not ops.Slice]  # a slice is only a view
    assert kinds == [ops.Linear, ops.CachedAttention, ops.Linear, ops.Linear, ops.Linear]


def test_the_last_layer_is_computed_only_for_the_selected_rows():
    fused = fuse(case("decoder-F16").program).ops
    last_attention = max(index for index, op in enumerate(fused) if type(op) is ops.CachedAttention)
    rows = [(type(op), op.out.rows) for op in fused[last_attention + 1 :] if type(op) is not ops.Gather]
    assert rows == [(ops.Linear, "wanted")] * 4  # the attention's output, the feed-forward part and the head
