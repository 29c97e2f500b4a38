"""Which tensor gets which type."""

import gguf
import pytest

from visum.quantising.mixes import MIXES, choose_types


def llama(layers=16, width=512):
    matrices = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_up", "ffn_down")
    names = [f"blk.{layer}.{name}.weight" for layer in reversed(range(layers)) for name in matrices]
    return dict.fromkeys(["token_embd.weight", "output.weight", *names], (64, width))


def column(types, name):
    return " ".join(types[f"blk.{layer}.{name}.weight"] for layer in range(16)).replace("Q", "").replace("_K", "")


def test_file_types_are_the_packages():
    for name, mix in MIXES.items():
        assert gguf.LlamaFileType(mix.file_type).name.partition("_")[2] == name.upper()


@pytest.mark.parametrize(
    ("mix", "values", "down", "output"),
    [
        ("q4_k_m", "6 6 4 4 6 4 4 6 4 4 6 4 4 6 6 6", "6 6 4 4 6 4 4 6 4 4 6 4 4 6 6 6", "Q4_K"),
        ("q4_k_s", "5 5 5 5" + " 4" * 12, "5 5" + " 4" * 14, "Q4_K"),
        ("q3_k_m", "5 5" + " 4" * 14, "5" + " 4" * 15, "Q4_K"),
        ("q2_k", "4" + " 4" * 15, "3" + " 3" * 15, "Q3_K"),
        ("iq4_xs", "5" + " 5" * 15, "5 5" + " I4_XS" * 14, "IQ4_XS"),
    ],
)
def test_sensitive_matrices_get_more_bits(mix, values, down, output):
    types = choose_types(MIXES[mix], llama(), "", sharing=4)
    assert (column(types, "attn_v"), column(types, "ffn_down")) == (values, down)
    assert (types["blk.3.attn_output.weight"], types["output.weight"]) == (output, "Q6_K")
    assert types["token_embd.weight"] == types["blk.3.attn_q.weight"] == MIXES[mix].base


def test_a_tied_table_is_treated_as_the_head():
    assert choose_types(MIXES["q4_0"], {"token_embd.weight": (9, 256)}, "") == {"token_embd.weight": "Q6_K"}


@pytest.mark.parametrize(("width", "expected"), [(960, {"Q5_0", "Q8_0"}), (200, {"F16"})])
def test_rows_that_do_not_fill_blocks_fall_back(width, expected):
    assert set(choose_types(MIXES["q4_k_m"], llama(width=width), "").values()) == expected


def test_experts_are_quantised_and_what_steers_them_is_not():
    expected = {
        "blk.0.ffn_up_exps.weight": ((16, 64, 256), "Q4_K"),
        "blk.0.ffn_down_exps.weight": ((16, 256, 64), "Q8_0"),
        "blk.0.ffn_gate_inp.weight": ((16, 256), "F32"),
        "blk.0.kernel.weight": ((16, 256), "F32"),
        "blk.0.attn_norm.weight": ((256,), "F32"),
        "v.patch_embd.weight": ((8, 3, 32, 32), "F32"),
    }
    types = choose_types(MIXES["q4_k_m"], {name: shape for name, (shape, _) in expected.items()}, r".*kernel\.weight")
    assert types == {name: kind for name, (_, kind) in expected.items()}
