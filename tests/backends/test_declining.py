"""A back end declines what it was not taught, and the choice among back ends says so."""

from dataclasses import dataclass, field, make_dataclass, replace

import numpy as np
import pytest
from backends.harness import TYPES, Recorder
from backends.op_cases import CASES, case

from visum.backends import open_backends
from visum.errors import BackendError
from visum.ops import program as ops


@dataclass(eq=False)
class Cube(ops.Op):
    x: ops.Value


@pytest.fixture(params=["cpu", "numpy", "torch"])
def backend(request):
    if request.param == "torch":
        pytest.importorskip("torch", reason="the torch back end needs the gpu extra")
    return open_backends(request.param, "fast", 1, "cpu").chain[0]


def last_op(name):
    return case(name).program.ops[-1]


def extended(original, value):
    """As if its class had gained an attribute."""
    kind = type(original)
    options = {"bases": (kind,), "eq": False, "frozen": kind.__dataclass_params__.frozen}
    return make_dataclass(kind.__name__, [("softcap", float, field(default=0.0))], **options)(
        **vars(original), softcap=value
    )


def test_an_invented_op_is_declined(backend):
    x = ops.Value("rows", 4)
    assert backend.declines(Cube(ops.Value("rows", 4), x)) == "the op Cube"


def test_an_invented_attribute_of_any_op_is_declined_unless_it_is_at_its_default(backend):
    examples = {type(op): op for name in CASES for op in case(name).program.ops}
    assert examples.keys() == {kind for kind in ops.Op.__subclasses__() if kind.__module__ == ops.__name__}
    for kind, op in examples.items():
        assert backend.declines(extended(op, 30.0)) == f"{kind.__name__} with softcap"
        assert backend.declines(extended(op, 0.0)) is None
    op = last_op("cached-rms-norms")
    assert backend.declines(replace(op, slot=extended(op.slot, 30.0))) == "KvSlot with softcap"
    assert backend.declines(replace(op, key_norm=extended(op.key_norm, 30.0))) == "Normalisation with softcap"


def test_an_invented_choice_is_declined(backend):
    assert backend.declines(replace(last_op("linear-scale"), activation="relu2")) == "'relu2'"
    assert backend.declines(replace(last_op("cached-head-8"), pairing="quarters")) == "'quarters'"
    assert backend.declines(replace(last_op("interpolate-bicubic"), mode="nearest")) == "'nearest'"


def test_an_invented_weight_type_is_declined(backend):
    linear = last_op("linear-mixed")
    weight = replace(linear.weights[2], type=replace(TYPES["Q5_0"], name="Q9_Z", code=999))
    for op in (replace(linear, weights=(*linear.weights[:2], weight)), replace(last_op("embed-F16"), table=weight)):
        assert backend.declines(op) == "the weight type Q9_Z"


@pytest.mark.parametrize("name", ["cpu", "auto"])
def test_sinking_to_numpy_warns_of_what_is_lacking(name):
    record = Recorder(np.random.default_rng(0))
    x = record.input("x", "rows", 32)
    program = record.output(record.experts(x, record.route(x, 2, 1), 2, 32, ("F16", "Q8_0", "F16")))
    with pytest.warns(UserWarning, match=r"cpu/\w+ lacks experts of which only one .* quantised\. .* NumPy"):
        assert open_backends(name, "fast", 1, "cpu").choose(program).name == "numpy"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["cpu", "numpy"])
def test_the_back_end_that_was_asked_for_gives_no_warning(name):
    assert open_backends(name, "fast", 1, None).choose(case("decoder-F16").program).name.startswith(name)


def test_what_no_back_end_runs_is_an_error():
    program = ops.Program(ops=[Cube(ops.Value("rows", 4), ops.Value("rows", 4))])
    with pytest.raises(BackendError, match=r"cpu/\w+ lacks the op Cube; numpy lacks the op Cube"):
        open_backends("cpu", "fast", 1, None).choose(program)
