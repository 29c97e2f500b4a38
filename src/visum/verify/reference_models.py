"""The reference's models, in float32. Nothing here comes from visum's families, and no checkpoint's code is run."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors import safe_open

from visum.checkpoint.folder import Checkpoint
from visum.errors import ModelError
from visum.verify.trace import Question

_LOCAL: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}
# The attention is named because a config.json could otherwise ask for a kernel from the hub.
_WEIGHTS: dict[str, Any] = {"dtype": torch.float32, "use_safetensors": True, "attn_implementation": "sdpa"}


class ReferenceModel(ABC):
    model: Any  # takes `inputs`, and gives logits
    tower: Any  # has `embeddings` and `encoder.layers`
    decoder: Any  # is called with `inputs_embeds`
    tokenizer: Any
    image_id: int
    features: tuple[int, ...]

    @abstractmethod
    def inputs(self, question: Question) -> tuple[list[int], dict[str, Any]]:
        """The prompt's ids, and the model's arguments."""


class Native(ReferenceModel):
    """A family that transformers implements, with its own processor."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        automatic: Any = transformers.AutoProcessor
        self._processor = automatic.from_pretrained(checkpoint.folder, **_LOCAL)
        self.model = _load(transformers.AutoModelForImageTextToText, checkpoint)
        parts, config = dict(self.model.model.named_children()), self.model.config
        self.tower = parts["vision_model" if "vision_model" in parts else "vision_tower"]
        self.decoder = parts["text_model" if "text_model" in parts else "language_model"]
        self.tokenizer, self.image_id = self._processor.tokenizer, config.image_token_id
        chosen = config.vision_feature_layer if config.model_type.startswith("llava") else -1
        self.features = tuple(int(state) % (len(self.tower.encoder.layers) + 1) for state in np.ravel(chosen))

    def inputs(self, question: Question) -> tuple[list[int], dict[str, Any]]:
        picture = Image.fromarray(question.pixels)
        if question.raw:
            text = f"{question.before}<image>{question.after}"
            inputs = self._processor(text=[text], images=[[picture]], return_tensors="pt")
        else:
            content = [*_text(question.before), {"type": "image", "image": picture}, *_text(question.after)]
            inputs = self._processor.apply_chat_template(
                _turns(None if question.system is None else _text(question.system), content),
                add_generation_prompt=True,
                tokenize=True,
                return_dict=True,
                return_tensors="pt",
            )
        return inputs["input_ids"][0].tolist(), dict(inputs)


class NanoLlava(ReferenceModel):
    """transformers' SigLIP and Qwen2, wired as nanoLLaVA's own code wires them."""

    image_id = -200

    def __init__(self, checkpoint: Checkpoint) -> None:
        settings = dict(checkpoint.config.values)
        vision = {"hidden_size": 1152, "intermediate_size": 4304, "num_attention_heads": 16, "num_hidden_layers": 27}
        vision |= {"image_size": 384, "patch_size": 14} | (settings.pop("vision_config", None) or {})
        vision["num_hidden_layers"] -= 1  # the last block is dropped
        self.features = (vision["num_hidden_layers"],)
        for key in ("model_type", "architectures", "auto_map"):
            settings.pop(key, None)
        self.model = _load(transformers.Qwen2ForCausalLM, checkpoint, config=transformers.Qwen2Config(**settings))
        self.decoder = self.model.model
        self.tokenizer = transformers.Qwen2Tokenizer.from_pretrained(checkpoint.folder, **_LOCAL)

        config = transformers.SiglipVisionConfig.from_dict(vision | {"vision_use_head": False})
        automatic: Any = transformers.AutoModel
        self.tower = automatic.from_config(config, dtype=torch.float32, attn_implementation="sdpa")
        self.tower.post_layernorm = torch.nn.Identity()
        width = self.model.config.hidden_size
        layers = torch.nn.Linear(config.hidden_size, width), torch.nn.GELU(), torch.nn.Linear(width, width)
        self._projector = torch.nn.Sequential(*layers)
        _fill(self.tower.eval(), checkpoint, "model.vision_tower.vision_tower.")
        _fill(self._projector, checkpoint, "model.mm_projector.")

    def inputs(self, question: Question) -> tuple[list[int], dict[str, Any]]:
        before, after = question.before, question.after
        if not question.raw:
            turns = _turns(question.system, f"{before}<image>\n{after}")
            text = self.tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
            before, after = text.split("<image>", 1)
        first, last = (self.tokenizer(text).input_ids for text in (before, after))
        rows = self._projector(self.tower(self._pixels(question)).last_hidden_state[0])
        table = self.model.get_input_embeddings().weight
        embeddings = torch.cat([table[first], rows, table[last]])
        return [*first, *[self.image_id] * len(rows), *last], {"inputs_embeds": embeddings[None]}

    def _pixels(self, question: Question) -> torch.Tensor:
        (width, height), side = question.size, max(question.size)
        square = Image.new("RGB", (side, side), (127, 127, 127))
        square.paste(Image.fromarray(question.pixels), ((side - width) // 2, (side - height) // 2))
        small = square.resize((self.tower.config.image_size,) * 2, Image.Resampling.BICUBIC)
        return (torch.from_numpy(np.array(small)).permute(2, 0, 1)[None] / 255 - 0.5) / 0.5


def _text(text: str) -> list[dict[str, Any]]:
    return [{"type": "text", "text": text}] if text else []


def _turns(system: Any, user: Any) -> list[dict[str, Any]]:
    turns = {"system": system, "user": user}
    return [{"role": role, "content": content} for role, content in turns.items() if content is not None]


def _load(kind: Any, checkpoint: Checkpoint, **settings: Any) -> Any:
    model, report = kind.from_pretrained(checkpoint.folder, output_loading_info=True, **_LOCAL, **_WEIGHTS, **settings)
    # transformers makes up what is missing. LLaVA never uses its tower's final norm or pooling head.
    unused = ("post_layernorm.", ".head.") if model.config.model_type.startswith("llava") else ()
    _refuse_missing(checkpoint, (name for name in report["missing_keys"] if not any(part in name for part in unused)))
    return model


def _fill(module: torch.nn.Module, checkpoint: Checkpoint, prefix: str) -> None:
    empty = module.state_dict()
    for filename in checkpoint.weight_files():
        with safe_open(checkpoint.folder / filename, "pt") as file:
            for name in file.keys():  # noqa: SIM118 (the file is no mapping)
                own = name.removeprefix(prefix).removeprefix("vision_model.")
                if name.startswith(prefix) and own in empty:
                    empty.pop(own).copy_(file.get_tensor(name))
    _refuse_missing(checkpoint, (prefix + name for name in empty))


def _refuse_missing(checkpoint: Checkpoint, names: Iterable[str]) -> None:
    if first := min(names, default=None):
        raise ModelError(
            f"{checkpoint.folder}: transformers finds no weights for {first}, so it is no reference for this "
            "checkpoint. Download the checkpoint's current revision."
        )
