"""Files that llama.cpp's tools wrote, so that a mistake in both visum's converter and its reader cannot cancel.

The LLaVA pair has random weights. llama.cpp's convert_legacy_llama.py and convert_image_encoder_to_gguf.py wrote it,
as they wrote the published pairs, and its answers are transformers' from the checkpoint.
"""

from pathlib import Path

import pytest
import tiny
from tiny.families import k_quant
from tiny.variants import assert_matches, family, load

from visum.architectures.llama import interleave_halves

LLAVA = [Path(__file__).parent / "llama_cpp" / name for name in ("llava.gguf", "llava-mmproj.gguf")]


@pytest.mark.parametrize("backend", ["cpu", "numpy"])
def test_the_converters_pair(backend):
    assert_matches(load(*LLAVA, backend=backend), tiny.cases("llama-cpp-llava"))
    assert family(*LLAVA).unknown_keys == []


def test_that_pair_tells_the_order_of_query_and_key_rows(monkeypatch):
    described = family(*LLAVA)
    tensors = described.files.tensors
    for name in [name for name in tensors if name.startswith("blk.") and name.split(".")[2] in ("attn_q", "attn_k")]:
        tensors[name] = interleave_halves(tensors[name], described.decoder.head_size)
    monkeypatch.setattr("visum.api.loading.open_family", lambda source: described)
    with pytest.raises(AssertionError):
        assert_matches(load(*LLAVA), tiny.cases("llama-cpp-llava"), 0.01)


@pytest.mark.parametrize(
    ("backend", "precision", "tolerance"), [("cpu", "exact", 1e-4), ("cpu", "fast", 0.1), ("numpy", "exact", 1e-4)]
)
def test_k_quants(backend, precision, tolerance):
    files = k_quant.FILE, tiny.gguf_pair("k-quant")[1]
    types = {tensor.type.name for tensor in family(*files).source.text.tensors.values()}
    assert types == {"F32", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"}
    assert_matches(load(*files, backend=backend, precision=precision), tiny.cases("k-quant"), tolerance)
