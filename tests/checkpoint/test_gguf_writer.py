import errno
import os
import shutil
from dataclasses import replace
from types import SimpleNamespace

import gguf
import numpy as np
import pytest

from visum.checkpoint import gguf_writer
from visum.checkpoint.gguf_writer import write_gguf
from visum.errors import ModelError
from visum.ops.tensor import Tensor
from visum.ops.weight_types import BF16, F16, F32, Q8_0

ONES = Tensor.from_floats(np.ones((2, 32)))


@pytest.mark.parametrize("target", [F32, F16, BF16, Q8_0], ids=lambda target: target.name)
def test_slices_add_up_to_the_whole_tensor(tmp_path, monkeypatch, target):
    monkeypatch.setattr(gguf_writer, "_SLICE_VALUES", 200)
    values = np.random.default_rng(0).normal(size=(7, 96)).astype(np.float32)
    order = np.array([6, 0, 5, 1, 4, 2, 3], np.int32)
    releases, reports = [], []
    matrix = replace(Tensor.from_floats(values), release=lambda: releases.append(1)).take_rows(order)
    tensors = {"bias": (Tensor.from_floats(values[0, :3]), F32), "w": (matrix, target), "last": (ONES, F16)}
    write_gguf(tmp_path / "m.gguf", "llama", {}, tensors, lambda *report: reports.append(report))

    bias, stored, last = gguf.GGUFReader(tmp_path / "m.gguf").tensors
    kind = gguf.GGMLQuantizationType[target.name]
    assert (stored.name, stored.tensor_type, stored.shape.tolist()) == ("w", kind, [96, 7])
    assert stored.data.tobytes() == gguf.quantize(values[order], kind).tobytes()
    assert (bias.data.tolist(), last.data.tolist()) == (values[0, :3].tolist(), [[1] * 32] * 2)
    assert len(releases) == 4
    assert reports[-1] == (12 + stored.n_bytes + 128,) * 2
    assert [path.name for path in tmp_path.iterdir()] == ["m.gguf"]


@pytest.mark.parametrize(
    ("value", "types"),
    [
        (3, "UINT32"),
        (-2, "INT32"),
        (0.5, "FLOAT32"),
        (True, "BOOL"),
        ("é", "STRING"),
        ([1, -2], "ARRAY INT32"),
        ([1, 0.5], "ARRAY FLOAT32"),
        (["a", "é"], "ARRAY STRING"),
    ],
)
def test_metadata_types(tmp_path, value, types):
    write_gguf(tmp_path / "m.gguf", "clip", {"key": value}, {"w": (ONES, F32)})
    fields = gguf.GGUFReader(tmp_path / "m.gguf").fields
    assert (fields["key"].contents(), " ".join(kind.name for kind in fields["key"].types)) == (value, types)
    assert fields["general.architecture"].contents() == "clip"


@pytest.fixture
def old_file(tmp_path):
    """A file that must come through the test untouched, and alone."""
    path = tmp_path / "m.gguf"
    path.write_bytes(b"old")
    yield path
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == {"m.gguf": b"old"}


@pytest.mark.parametrize(
    ("values", "target", "cause"),
    [
        (np.full((1, 32), -65520.0), F16, "holds 65520, which overflows F16"),
        (np.full((1, 32), 1e7), Q8_0, "overflows Q8_0"),
        (np.ones((2, 48)), Q8_0, "needs a multiple of 32"),
    ],
)
def test_values_that_do_not_fit(old_file, values, target, cause):
    with pytest.raises(ModelError, match=cause):
        write_gguf(old_file, "llama", {}, {"fine": (ONES, F32), "w": (Tensor.from_floats(values), target)})


def test_the_largest_f16_fits(tmp_path):
    write_gguf(tmp_path / "m.gguf", "llama", {}, {"w": (Tensor.from_floats(np.array([65519.0])), F16)})
    assert gguf.GGUFReader(tmp_path / "m.gguf").tensors[0].data.tolist() == [65504]


def test_an_integer_too_wide(old_file):
    with pytest.raises(ModelError, match="the value of n does not fit"):
        write_gguf(old_file, "llama", {"n": 1 << 32}, {})


def test_ctrl_c(old_file):
    def interrupt(done, total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_gguf(old_file, "llama", {}, {"w": (ONES, F32)}, interrupt)


def test_a_disk_that_is_full_at_the_start(old_file, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100))
    with pytest.raises(ModelError, match="MB free"):
        write_gguf(old_file, "llama", {}, {"w": (ONES, F32)})


def test_a_disk_that_fills_up(old_file, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(ModelError, match=r"m\.gguf: cannot be written \(No space left"):
        write_gguf(old_file, "llama", {}, {"w": (ONES, F32)})


@pytest.mark.parametrize(("name", "cause"), [("absent/m.gguf", "cannot be written"), (".", "not a regular file")])
def test_bad_destinations(old_file, name, cause):
    with pytest.raises(ModelError, match=cause):
        write_gguf(old_file.parent / name, "llama", {}, {"w": (ONES, F32)})
