"""Every family against its reference's answers."""

import json
import re

import numpy as np
import pytest
import tiny
from safetensors.numpy import load_file
from tiny.variants import EXACT, ask, assert_matches, copy, edit_tensors, load

from visum.checkpoint.gguf_file import GgufFile

every_family = pytest.mark.parametrize("name", tiny.NAMES)
every_gguf_family = pytest.mark.parametrize("name", tiny.GGUF_NAMES)


def short_cases(name):
    return [tiny.case(name, "tall"), tiny.case(name, "text-only")]


@every_family
@pytest.mark.parametrize("precision", ["exact", "fast"])
def test_native(name, precision):
    tolerance = EXACT if precision == "exact" else 0.05 * tiny.MODELS[name].slack
    assert_matches(load(tiny.checkpoint(name), precision=precision), tiny.cases(name), tolerance)


@every_family
def test_numpy(name):
    cases = [case for case in tiny.cases(name) if case.image_tokens < 1500]
    assert_matches(load(tiny.checkpoint(name), backend="numpy"), cases)


@pytest.mark.parametrize("mode", ["fast", "hybrid"])
def test_parallel_box_decoding(mode):
    model = load(tiny.checkpoint("locate-anything"))
    for case in tiny.cases("locate-anything"):
        answer = model.ask(case.prompt, max_tokens=20, decode=mode)
        assert answer.output_ids == case.extra[f"{mode}_ids"], case.name
        assert answer.forward_passes == case.extra["forward_passes"][mode], case.name


@every_gguf_family
def test_f32_gguf(name):
    assert_matches(load(*tiny.gguf_pair(name)), tiny.cases(name))


@every_gguf_family
@pytest.mark.parametrize(("outtype", "tolerance"), [("f16", 0.02), ("bf16", 0.15), ("q8_0", 0.3)])
def test_narrower_gguf(name, outtype, tolerance):
    """Rounded weights may choose another token, so the reference's first token is looked up among the likeliest."""
    pair = tiny.gguf_pair(name, outtype)
    model = load(*pair)
    unquantised = "|".join(part.unquantised for part in model._family.parts)
    for file, prefixes in zip(pair, ("blk.", ("v.blk.", "mm.")), strict=True):
        tensors = GgufFile(file).tensors
        names = [key for key in tensors if key.startswith(prefixes) and not re.fullmatch(unquantised, key)]
        matrices = [tensors[key] for key in names if tensors[key].shape[-1] % 32 == 0]  # Q8_0's block
        assert max(matrices, key=lambda tensor: np.prod(tensor.shape)).type.name == outtype.upper()
    for case in short_cases(name):
        (piece,) = model.stream(case.prompt, max_tokens=1, top_logprobs=5, decode="slow")
        logprobs = {token.id: token.logprob for token in piece.alternatives}
        assert logprobs[case.output_ids[0]] == pytest.approx(case.logprobs[0], abs=tolerance * tiny.MODELS[name].slack)


def save_narrow(path, tensors, kind):
    """NumPy has no bfloat16, so the file is written by hand. The values are exact in the type."""
    header, data = {}, b""
    for name, values in tensors.items():
        raw = (
            values.astype(np.float16) if kind == "F16" else (values.view(np.uint32) >> 16).astype(np.uint16)
        ).tobytes()
        header[name] = {"dtype": kind, "shape": values.shape, "data_offsets": [len(data), len(data) + len(raw)]}
        data += raw
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


@every_family
@pytest.mark.parametrize("kind", ["F16", "BF16"])
def test_a_16_bit_checkpoint_equals_its_values_in_float32(name, kind, tmp_path):
    wide, narrow = copy(name, tmp_path / "wide"), copy(name, tmp_path / "narrow")
    with edit_tensors(wide) as tensors:
        for values in tensors.values():
            bits = values.view(np.uint32) & 0xFFFF0000
            values[...] = values.astype(np.float16) if kind == "F16" else bits.view(np.float32)
    save_narrow(narrow / "model.safetensors", load_file(wide / "model.safetensors"), kind)
    case = tiny.case(name, "tall")
    expected, answer = ask(load(wide), case), ask(load(narrow), case)
    assert answer.output_ids == expected.output_ids
    assert answer.logprobs == pytest.approx(expected.logprobs, abs=EXACT)
