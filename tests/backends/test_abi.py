"""Choosing a build, and the ctypes mirror of native/api.h."""

import ctypes
import os
import platform
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from visum.backends.cpu import CpuBackend, abi
from visum.errors import BackendError

HEADER = Path(__file__).parents[2] / "native" / "api.h"
NEEDS = {  # as Linux names the features
    "portable": "",
    "avx2": "avx2 fma f16c",
    "avxvnni": "avx2 fma f16c avx_vnni",
    "avx512bw": "avx2 fma f16c avx512f avx512bw avx512dq avx512vl",
    "avx512": "avx2 fma f16c avx512f avx512bw avx512dq avx512vl avx512_vnni",
    "neon": "asimddp",
    "i8mm": "asimddp i8mm",
}


def test_the_best_build_for_this_cpu_is_chosen(monkeypatch):
    """An emulator shows its host's /proc/cpuinfo, so tools/test-arm says what to expect."""
    monkeypatch.delenv("VISUM_ISA", raising=False)
    if not (expected := os.environ.get("EXPECTED_BUILDS", "").split()):
        if platform.system() != "Linux":
            pytest.skip("reads /proc/cpuinfo")
        features = set(Path("/proc/cpuinfo").read_text().split())
        expected = [name for name, needs in NEEDS.items() if features.issuperset(needs.split())]
    assert abi.instruction_sets() == expected
    assert CpuBackend("fast", 1).name == f"cpu/{expected[-1]}"


@pytest.mark.parametrize("isa", abi.instruction_sets())
def test_visum_isa_forces_a_build(isa, monkeypatch):
    monkeypatch.setenv("VISUM_ISA", isa.upper())
    native = CpuBackend("fast", 1)
    assert native.name == f"cpu/{isa}"
    assert Path(native.engine.library._name).name == f"visum_{isa}.so"


@pytest.mark.parametrize("isa", sorted({*NEEDS, "sse9"} - {*abi.instruction_sets()}))
def test_visum_isa_cannot_force_a_build_that_the_cpu_lacks(isa, monkeypatch):
    monkeypatch.setenv("VISUM_ISA", isa)
    with pytest.raises(BackendError, match=f"VISUM_ISA is '{isa}', and this CPU runs portable"):
        CpuBackend("fast", 1)


def test_missing_kernels_are_explained(tmp_path, monkeypatch):
    monkeypatch.setenv("VISUM_KERNELS", str(tmp_path))
    with pytest.raises(BackendError, match=r"visum_portable\.so.*--backend numpy"):
        abi.open_library.__wrapped__("portable")


def test_a_library_of_another_version_is_refused(monkeypatch):
    built = abi.ABI_VERSION
    monkeypatch.setattr(abi, "ABI_VERSION", built + 1)
    with pytest.raises(BackendError, match=rf"visum_portable\.so has version {built} .* needs {built + 1}\. Install"):
        abi.open_library.__wrapped__("portable")


# Names a C++ type as `code` names its mirror.
PRELUDE = """
#include <type_traits>
using namespace visum;
template <class T> constexpr int code() {
    if constexpr (std::is_void_v<T>) return 0;
    else return 8 * sizeof(T) +
        (std::is_pointer_v<T> ? 1 : std::is_floating_point_v<T> ? 2 : std::is_scalar_v<T> ? 3 : 4);
}
template <int... CODES> struct Codes {};
template <class Result, class... Arguments> Codes<code<Result>(), code<Arguments>()...> codes(Result (*)(Arguments...));
"""


def code(mirror):
    if mirror is None:
        return 0
    kinds = {ctypes.c_void_p: 1, ctypes.c_char_p: 1, ctypes.c_float: 2, ctypes.c_double: 2}
    return 8 * ctypes.sizeof(mirror) + (kinds | {ctypes.c_int32: 3, ctypes.c_int64: 3}).get(mirror, 4)


def fields_of(mirror):
    for field, kind in mirror._fields_:
        offset = getattr(mirror, field).offset
        if (mirror, field) == (abi.Experts, "matrices"):  # the header names each
            for index, name in enumerate(("gate", "up", "down")):
                yield name, abi.Matrix, offset + index * ctypes.sizeof(abi.Matrix)
        else:
            yield field, kind, offset


def claims():
    """What abi.py believes about everything that the header declares, as C++ conditions."""
    header = HEADER.read_text()
    for name in re.findall(r"^struct (\w+)(?: : Op)? \{$", header, re.MULTILINE):
        mirror = getattr(abi, name)
        yield f"sizeof({name}) == {ctypes.sizeof(mirror)}"
        for field, kind, offset in fields_of(mirror):
            yield f"offsetof({name}, {field}) == {offset}"
            yield f"code<decltype({name}::{field})>() == {code(kind)}"
    for name in re.findall(r"^VISUM_API .*?(visum_\w+)\(", header, re.MULTILINE):
        codes = ", ".join(str(code(kind)) for kind in (abi._SIGNATURES | {"visum_abi_version": [ctypes.c_int32]})[name])
        yield f"std::is_same_v<decltype(codes({name})), Codes<{codes}>>"
    for name in ("ABI_VERSION", "DONE", "PAUSED", "OUT_OF_MEMORY", "BAD_INDEX", "UNSUPPORTED"):
        yield f"{name} == {getattr(abi, name)}"
    for name in ("ADD", "MULTIPLY", "SCALE", "CLAMP", "ACTIVATE"):
        yield f"Elementwise::{name} == {getattr(abi, name)}"
    yield f"Phase::MOST == {abi.MOST_PHASES}"
    yield f"Linear::MOST_MATRICES == {abi.MOST_MATRICES}"
    for number, kind in enumerate(abi.KINDS):
        yield f"Op::{re.sub('(?<=.)(?=[A-Z])', '_', kind.__name__).upper()} == {number}"
    for number, name in enumerate(abi.ACTIVATIONS):
        yield f"{(name or 'identity').upper()} == {number}"


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_the_mirror_matches_the_header():
    source = PRELUDE + "".join(f'static_assert({claim}, "{claim}");\n' for claim in claims())
    assert "offsetof(CachedAttention, page_offset)" in source
    assert "codes(visum_run)" in source
    command = ["c++", "-std=c++20", "-fsyntax-only", "-w", "-include", HEADER, "-x", "c++", "-"]
    compiler = subprocess.run(command, input=source, capture_output=True, text=True)
    assert compiler.returncode == 0, compiler.stderr
