"""Packing weights, and the cache that keeps them on disk."""

import itertools
import os
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import tiny
from backends.harness import normal, random_matrix
from filelock import FileLock
from tiny.variants import copy, edit_tensors

import visum
from visum.backends.cpu import CpuBackend, packed_cache, packing
from visum.backends.numpy import NumpyBackend
from visum.ops.backend import Call, complete
from visum.ops.program import Linear, Program, Value

TYPES = ["Q8_0", "F16", "Q4_K", "F32", "Q6_K"]
CALL = Call({"x": normal(np.random.default_rng(0), 7, 256)})


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    monkeypatch.setattr(packing, "_BATCH_BYTES", 50_000)
    monkeypatch.setattr(packed_cache, "_LEAST_BYTES", 1)
    monkeypatch.setattr(packed_cache, "_SPARED_BYTES", 0)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv(packed_cache.LIMIT_VARIABLE)
    yield tmp_path / "cache/visum/packed"
    packed_cache.finish_writing()


@pytest.fixture
def packings(monkeypatch):
    """An entry for each time that weights are packed."""
    counted, batches = [], packing.PackedWeights._batches
    monkeypatch.setattr(packing.PackedWeights, "_batches", lambda self: counted.append(self) or batches(self))
    return counted


def chain(seed=0, stamp="a"):
    rng, program = np.random.default_rng(seed), Program(weights_stamp=stamp)
    x = program.input("x", "rows", 256)
    for name in TYPES:
        x = program.add(Linear(Value("rows", 256), x, (random_matrix(rng, name, 256, 256),), (None,)))
    program.outputs["out"] = x
    return program


def result(program, precision="exact"):
    out = complete(CpuBackend(precision, 2).compile(program).run(CALL))["out"]
    packed_cache.finish_writing()
    return out


def assert_right(program):
    np.testing.assert_allclose(result(program), complete(NumpyBackend().compile(program).run(CALL))["out"], atol=1e-4)


@pytest.mark.parametrize("abandoned_after", [(1,), (4, 2, 1)])
def test_packing_that_was_abandoned_leaves_no_trace(abandoned_after):
    executable = CpuBackend("exact", 2).compile(chain(stamp=""))
    for pauses in abandoned_after:
        assert len(list(itertools.islice(executable.run(CALL), pauses))) == pauses
    assert np.array_equal(complete(executable.run(CALL))["out"], result(chain()))


def test_later_loads_map_what_the_first_packed(folder, packings):
    first = {precision: result(chain(), precision) for precision in ("exact", "fast")}
    for precision, expected in first.items():
        assert np.array_equal(result(chain(), precision), expected)
    assert len(packings) == len(list(folder.glob("*.packed"))) == 2


def test_other_weights_are_packed_again(packings):
    permuted = chain()
    permuted.ops[2] = replace(op := permuted.ops[2], weights=(op.weights[0].take_rows(np.arange(256)[::-1]),))
    one_byte = chain(stamp="b")
    one_byte.ops[0].weights[0].data[-1] ^= 0x40
    for program in (chain(), chain(seed=1), permuted, one_byte):
        assert_right(program)
    assert len(packings) == 4


def test_a_model_that_is_changed_in_place_is_packed_again(tmp_path, packings):
    model, case = copy("smolvlm", tmp_path / "model"), tiny.case("smolvlm", "text-only")

    def logprobs():
        loaded = visum.load(model, backend="cpu")
        packed_cache.finish_writing()
        return loaded.ask(case.prompt, max_tokens=3).logprobs

    before, times = logprobs(), (model / "model.safetensors").stat()
    assert logprobs() == before and len(packings) == 1
    with edit_tensors(model) as tensors:
        next(values for name, values in tensors.items() if "down_proj" in name)[-1, -1] += 1
    os.utime(model / "model.safetensors", ns=(times.st_atime_ns, times.st_mtime_ns))
    assert logprobs() != before


@pytest.mark.parametrize("size", [0, 4096, 10**6])
def test_a_file_of_the_wrong_size_is_replaced(folder, packings, size):
    result(chain())
    os.truncate(*folder.glob("*.packed"), size)
    for _ in range(2):
        assert_right(chain())
    assert len(packings) == 2


def test_the_folder_can_be_deleted_while_it_is_in_use(folder):
    expected = result(chain())
    executable = CpuBackend("exact", 2).compile(chain())
    complete(executable.run(CALL))
    shutil.rmtree(folder)
    assert np.array_equal(complete(executable.run(CALL))["out"], expected)


def test_the_least_recently_used_go_first(folder, packings, monkeypatch):
    for stamp in "ab":
        result(chain(stamp=stamp))
    for path in folder.glob("*.packed"):
        os.utime(path, (1, 1))
    monkeypatch.setenv(packed_cache.LIMIT_VARIABLE, str(2.5 * path.stat().st_size / 1e9))
    for stamp, count in zip("acab", (2, 3, 3, 4), strict=True):
        result(chain(stamp=stamp))
        assert (len(packings), len(list(folder.glob("*.packed")))) == (count, 2)


@pytest.mark.parametrize("obstacle", ["no limit", "no room", "no folder", "a failing disk", "another writer"])
def test_nothing_is_lost_when_it_cannot_be_kept(obstacle, folder, monkeypatch):
    folder.mkdir(parents=True)
    lock = FileLock(folder / "lock")
    match obstacle:
        case "no limit":
            monkeypatch.setenv(packed_cache.LIMIT_VARIABLE, "0")
        case "no room":
            monkeypatch.setattr(packed_cache, "_SPARED_BYTES", 2**60)
        case "no folder":
            monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)
        case "a failing disk":
            monkeypatch.setattr(os, "fsync", lambda _: os.close(-1))
        case "another writer":
            lock.acquire()
    assert_right(chain())
    assert {path.name for path in folder.iterdir()} <= {"lock"}
    lock.release()


def test_a_process_finishes_writing_before_it_exits(folder):
    folder.mkdir(parents=True)
    (folder / "partial").write_bytes(b"a killed writer's")
    script = "import numpy; from visum.backends.cpu import packed_cache as cache; cache._SPARED_BYTES = 0\n"
    script += "cache.keep('k', numpy.uint8([1, 2]))"
    subprocess.run([sys.executable, "-c", script], check=True)
    assert packed_cache.find("k", 2).tolist() == [1, 2] and not (folder / "partial").exists()


@pytest.mark.parametrize("text", ["-1", "lots", "nan"])
def test_a_bad_limit_is_named(text, monkeypatch):
    monkeypatch.setenv(packed_cache.LIMIT_VARIABLE, text)
    with pytest.raises(visum.BackendError, match=f"VISUM_PACKED_CACHE_GB is '{text}'"):
        result(chain())
