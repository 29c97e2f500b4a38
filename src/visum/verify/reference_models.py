"""The reference's models, in float32. Nothing here comes from visum's families, and no checkpoint's code is run."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors import safe_open
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from visum.checkpoint.folder import Checkpoint
from visum.errors import ModelError
from visum.verify.trace import Question

_LOCAL: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}
_WEIGHTS: dict[str, Any] = {"dtype": torch.float32, "use_safetensors": True}
# These are named because a config.json could otherwise ask for a kernel from the hub.
_WEIGHTS |= {"attn_implementation": "sdpa", "experts_implementation": "eager"}


class ReferenceModel(ABC):
    remark: ClassVar[str] = ""  # for the report
    model: Any  # continues an answer from its ids
    tower: Any  # None if the patches go straight to the decoder
    decoder: Any  # is called with `inputs_embeds`
    image_id: int
    patch: int
    merge = 1  # the side of the blocks in which the processor orders patches
    normalises = True  # whether the processor does, and not the model

    @abstractmethod
    def __init__(self, checkpoint: Checkpoint) -> None: ...

    @abstractmethod
    def inputs(self, question: Question, image_marker: str) -> dict[str, Any]:
        """As a processor gives them: `input_ids`, `pixel_values` and more."""

    def forward(self, inputs: Mapping[str, Any]) -> Any:
        return self.model(**inputs, use_cache=True, logits_to_keep=1)

    def features(self, states: int) -> tuple[int, ...]:
        """Those of the tower's states that the projector reads."""
        return (states - 1,)


def reference_for(checkpoint: Checkpoint) -> type[ReferenceModel] | None:
    if checkpoint.config.values["model_type"] == "llava-qwen2":
        return NanoLlava
    if checkpoint.config.values["model_type"] == "gemma4_unified":
        return Gemma4Unified
    return Native if _model_type(checkpoint) else None


def _model_type(checkpoint: Checkpoint) -> str | None:
    """The class that the checkpoint names outranks its model type: LightOnOCR calls itself `mistral3`."""
    config, classes = checkpoint.config.values, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    kinds = [kind for kind in (config["model_type"], *classes) if kind in classes]
    named = str(config.get("architectures")).lower()
    fallback = config["model_type"] if config["model_type"] in classes else None
    return next((kind for kind in kinds if repr(classes[kind]).lower() in named), fallback)


class Native(ReferenceModel):
    """A family that transformers implements, with its own processor."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        kind = _model_type(checkpoint)
        settings: Any = transformers.CONFIG_MAPPING[kind]
        processor: Any = transformers.AutoProcessor
        if kind != checkpoint.config.values["model_type"]:
            processor = transformers.PROCESSOR_MAPPING[settings]
        self._processor = processor.from_pretrained(checkpoint.folder, **_LOCAL)
        config = settings.from_pretrained(checkpoint.folder, **_LOCAL)
        if hasattr(config, "audio_config"):
            config.audio_config = None  # no sound is given, so its encoder need not load
        self.model = _load(transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[settings], checkpoint, config=config)
        self.decoder, tower = self.model.get_decoder(), self.model.get_encoder("image")
        self.tower = None if self.decoder in tower.modules() else tower  # where it finds none, it gives the model
        self.image_id, self.patch = config.image_token_id, config.vision_config.patch_size
        self.merge = getattr(self._processor.image_processor, "merge_size", 1)
        self.normalises = self._processor.image_processor.do_normalize

    def features(self, states: int) -> tuple[int, ...]:
        config = self.model.config
        chosen = config.vision_feature_layer if config.model_type.startswith("llava") else -1
        return tuple(int(state) % states for state in np.ravel(chosen)) if states else ()

    def inputs(self, question: Question, image_marker: str) -> dict[str, Any]:
        picture = Image.fromarray(question.pixels)
        if question.raw:
            text = f"{question.before}{image_marker}{question.after}"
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
        return dict(inputs)


class Gemma4Unified(Native):
    """transformers 5.27 has two masks for it. Its `forward` lets a picture's rows see each other in global layers too.
    Its `create_masks_for_generate` does not, like Gemma 4's other sizes, and says that this is the model's design.
    """

    remark = " (with the masks that it makes for a static cache)"

    def forward(self, inputs: Mapping[str, Any]) -> Any:
        rows = self.model.get_input_embeddings()(inputs["input_ids"])
        masks = self.model.create_masks_for_generate(
            self.model.config, rows, inputs["attention_mask"], None, None, inputs["mm_token_type_ids"]
        )
        return super().forward({**inputs, "attention_mask": masks})


class NanoLlava(ReferenceModel):
    """transformers' SigLIP and Qwen2, wired as nanoLLaVA's own code wires them."""

    remark = " (its SigLIP and Qwen2, wired as nanoLLaVA)"
    image_id = -200

    def __init__(self, checkpoint: Checkpoint) -> None:
        settings = dict(checkpoint.config.values)
        vision = {"hidden_size": 1152, "intermediate_size": 4304, "num_attention_heads": 16, "num_hidden_layers": 27}
        vision |= {"image_size": 384, "patch_size": 14} | (settings.pop("vision_config", None) or {})
        vision["num_hidden_layers"] -= 1  # the last block is dropped
        self.patch = vision["patch_size"]
        for key in ("model_type", "architectures", "auto_map"):
            settings.pop(key, None)
        self.model = _load(transformers.Qwen2ForCausalLM, checkpoint, config=transformers.Qwen2Config(**settings))
        self.decoder = self.model.model
        self._tokenizer = transformers.Qwen2Tokenizer.from_pretrained(checkpoint.folder, **_LOCAL)

        config = transformers.SiglipVisionConfig.from_dict(vision | {"vision_use_head": False})
        automatic: Any = transformers.AutoModel
        self.tower = automatic.from_config(config, dtype=torch.float32, attn_implementation="sdpa")
        self.tower.post_layernorm = torch.nn.Identity()
        width = self.model.config.hidden_size
        layers = torch.nn.Linear(config.hidden_size, width), torch.nn.GELU(), torch.nn.Linear(width, width)
        self._projector = torch.nn.Sequential(*layers)
        _fill(self.tower.eval(), checkpoint, "model.vision_tower.vision_tower.")
        _fill(self._projector, checkpoint, "model.mm_projector.")

    def inputs(self, question: Question, image_marker: str) -> dict[str, Any]:
        before, after = question.before, question.after
        if not question.raw:
            turns = _turns(question.system, f"{before}<image>\n{after}")
            text = self._tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
            before, after = text.split("<image>", 1)
        first, last = (self._tokenizer(text).input_ids for text in (before, after))
        ids = [*first, *[self.image_id] * (self.tower.config.image_size // self.patch) ** 2, *last]
        return {"input_ids": torch.tensor([ids]), "pixel_values": self._pixels(question)}

    def forward(self, inputs: Mapping[str, Any]) -> Any:
        ids = inputs["input_ids"]
        embeddings = self.model.get_input_embeddings()(ids.clamp(min=0))
        embeddings[ids == self.image_id] = self._projector(self.tower(inputs["pixel_values"]).last_hidden_state[0])
        return super().forward({"inputs_embeds": embeddings})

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
