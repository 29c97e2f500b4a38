"""The tiny SmolVLM with each of the decoder's options that no family's own model has."""

import json
from functools import partial

from safetensors.numpy import load_file, save_file

from tiny.families import PROMPTS, Tiny, smolvlm
from tiny.weights import Weights

_SHORT = {"original_max_position_embeddings": 64}  # so that a head's eight frequencies meet every rule
_YARN = {"rope_type": "yarn", "factor": 128.0} | _SHORT
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
OPTIONS = {
    "mistral-window": {"model_type": "mistral", "sliding_window": 40},
    "rope-linear": {"rope_scaling": {"type": "linear", "factor": 4.0}},
    "rope-llama3": {"rope_scaling": _LLAMA3 | _SHORT},
    "rope-yarn": {"rope_scaling": _YARN},
    "rope-yarn-tuned": {"rope_scaling": _YARN | {"beta_fast": 4.0, "beta_slow": 0.1, "attention_factor": 1.2}},
    "idefics3-8b": {
        "_flash_attn_2_enabled": True,
        "architectures": ["VLlama3ForCausalLM"],
        "max_position_embeddings": 131072,
        "neftune_noise_alpha": 0.0,
        "perceiver_config": {"model_type": "vllama3", "resampler_depth": 6},
        "qk_layer_norms": False,
        "rope_scaling": _LLAMA3 | {"original_max_position_embeddings": 8192},
        "rope_theta": 500000.0,
        "use_resampler": False,
    },
    "attention-bias": {"attention_bias": True},
    "mlp-bias": {"mlp_bias": True},
}
_BIASED = {"attention_bias": ".self_attn.", "mlp_bias": ".mlp."}


def write(option, folder):
    smolvlm.write(folder)
    config, weights = json.loads((folder / "config.json").read_text()), Weights(load_file(folder / "model.safetensors"))
    config["text_config"] |= option
    for module in (_BIASED[key] for key in option if key in _BIASED):
        for name in [name for name in weights if "text_model" in name and module in name]:
            weights.draw(name.replace(".weight", ".bias"), len(weights[name]), scale=0.3)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


_PROMPTS = {"picture": PROMPTS["picture"]}
MODELS = {name: Tiny(partial(write, option), _PROMPTS, built_in=False) for name, option in OPTIONS.items()}
