"""The native builds under test, and what each precision rounds."""

import functools
from dataclasses import replace

import pytest
from backends.harness import FLOAT32, Rounding

from visum.backends.cpu import CpuBackend, abi

# Half a step: float products have at least 2047 levels on each side of zero, the inputs of quantised weights have 127,
# and the cache has at least 2047.
ROUNDING = {"exact": FLOAT32, "fast": Rounding(floats=0.5 / 2047, quantised_inputs=0.5 / 127, cache=0.5 / 2047)}

every_instruction_set = pytest.mark.parametrize("isa", abi.instruction_sets())


def rounding_of(isa, precision):
    return replace(ROUNDING[precision], narrow_sums=isa in ("avx2", "avx512bw"))


def every_build(test):
    return every_instruction_set(pytest.mark.parametrize("precision", ROUNDING)(test))


def outer_builds(test):
    """For what all builds have in common, such as how work is shared out: the plainest and the one that is used."""
    builds = [("portable", "exact"), (abi.instruction_sets()[-1], "fast")]
    return pytest.mark.parametrize(("isa", "precision"), builds)(test)


@functools.cache
def backend(isa, precision, threads=2, byte_cache=False):
    return CpuBackend(precision, threads, isa, byte_cache)
