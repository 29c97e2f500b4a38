"""A SmolVLM whose decoder is wide enough for K-quants. llama-quantize made `FILE` from it:

visum convert CHECKPOINT --outtype f32 --outfile f32.gguf
llama-quantize --tensor-type attn_q=q2_k --tensor-type attn_k=q3_k --tensor-type ffn_gate=q5_k f32.gguf FILE Q4_K_M
"""

import json
from pathlib import Path

from safetensors.numpy import load_file, save_file

from tiny.families import PROMPTS, Tiny, smolvlm
from tiny.weights import VISION_WIDTH, WIDTH, Weights

FILE = Path(__file__).parents[2] / "families" / "llama_cpp" / "k-quant.gguf"
_WIDE = 256  # a K-quant's block


def write(folder):
    smolvlm.write(folder)
    config, weights = json.loads((folder / "config.json").read_text()), Weights(load_file(folder / "model.safetensors"))
    config["text_config"] |= {"hidden_size": _WIDE, "intermediate_size": _WIDE}
    weights.linear("model.connector.modality_projection.proj", _WIDE, 4 * VISION_WIDTH, False)
    for name, narrow in list(weights.items()):
        if ".layers." in name and "text_model" in name and narrow.ndim == 2:
            outputs = _WIDE // 2 if "k_proj" in name or "v_proj" in name else _WIDE
            weights.linear(name.removesuffix(".weight"), outputs, _WIDE, False, narrow.std() * narrow.shape[1] ** 0.5)
        elif "text_model" in name or "lm_head" in name:
            wide = narrow.repeat(_WIDE // WIDTH, axis=-1)
            weights.draw(name, *wide.shape, scale=0.1, centre=1.0)
            weights[name] *= wide / (4 if name.endswith("model.norm.weight") else 1)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def reference(folder):
    """The decoder's weights are those that transformers itself dequantises from the file."""
    import torch
    import transformers

    from tiny.references import Transformers

    whole = Transformers(folder)
    text = transformers.LlamaForCausalLM.from_pretrained(FILE.parent, gguf_file=FILE.name, dtype=torch.float32)
    whole.model.model.text_model.load_state_dict(text.model.state_dict())
    whole.model.lm_head.load_state_dict(text.lm_head.state_dict())
    return whole


MODELS = {"k-quant": Tiny(write, {name: PROMPTS[name] for name in ("picture", "text-only")}, reference, built_in=False)}
