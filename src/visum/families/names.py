"""From a checkpoint's tensor names to GGUF's, which visum uses throughout."""

import re
from collections.abc import Mapping

from visum.ops.tensor import Tensor

# Within a tower, then within one of its blocks.
SIGLIP_NAMES = {
    "embeddings.patch_embedding": "v.patch_embd",
    "embeddings.position_embedding": "v.position_embd",
    "embeddings.class_embedding": "v.class_embd",
    "pre_layrnorm": "v.pre_ln",  # transformers' spelling
    "post_layernorm": "v.post_ln",
} | {
    f"encoder.layers.N.{name}": f"v.blk.N.{gguf}"
    for name, gguf in {
        "layer_norm1": "ln1",
        "layer_norm2": "ln2",
        "mlp.fc1": "ffn_up",
        "mlp.fc2": "ffn_down",
        **{f"self_attn.{part}_proj": f"attn_{part}" for part in ("q", "k", "v", "out")},
    }.items()
}

LLAMA_NAMES = {"embed_tokens": "token_embd", "norm": "output_norm", "lm_head": "output"} | {
    f"layers.N.{name}": f"blk.N.{gguf}"
    for name, gguf in {
        "input_layernorm": "attn_norm",
        "post_attention_layernorm": "ffn_norm",
        "self_attn.o_proj": "attn_output",
        **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
        **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
    }.items()
}

# Versions of transformers nest the same modules under different runs of these.
_WRAPPERS = re.compile(r"(?:(?:model|language_model|text_model|vision_tower|vision_model)\.)*")
_BLOCK = re.compile(r"(?<=layers\.)\d+|(?<=blocks\.)\d+")


def rename(tensors: Mapping[str, Tensor], names: Mapping[str, str]) -> dict[str, Tensor]:
    """The tensors whose modules are in `names`, where N stands for a block's number."""
    renamed = {}
    for name, tensor in tensors.items():
        bare = _WRAPPERS.sub("", name, count=1)
        module, kind = bare.rsplit(".", 1) if bare.endswith((".weight", ".bias")) else (bare, None)
        block = _BLOCK.search(module)
        if target := names.get(_BLOCK.sub("N", module)):
            target = target.replace("N", block[0]) if block else target
            renamed[f"{target}.{kind}" if kind else target] = tensor
    return renamed
