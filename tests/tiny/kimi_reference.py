"""Kimi-VL in PyTorch: LocateAnything's MoonViT, transformers' DeepSeek-V3, and tiktoken's procedure written out.

Moonshot's own code needs transformers 4. Nothing here uses visum.
"""

import base64
import itertools
import json
import math

import numpy as np
import regex
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file

from tiny.families.kimi_vl import CONTROLS, END, IMAGE
from tiny.locate_reference import LocateAnything
from tiny.references import answer_of, greedy, under

_UPPER, _LOWER = (rf"[[{cases}\p{{Lm}}\p{{Lo}}\p{{M}}]--\p{{Han}}]" for cases in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
_SPLIT = regex.compile(
    rf"\p{{Han}}+|[^\r\n\p{{L}}\p{{N}}]?(?:{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*)(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    regex.VERSION1,
)
_AS_IN_LOCATE_ANYTHING = {"vision_tower": "vision_model", "multi_modal_projector.pre_norm": "mlp1.0"}
_AS_IN_LOCATE_ANYTHING |= {"multi_modal_projector.linear_1": "mlp1.1", "multi_modal_projector.linear_2": "mlp1.3"}


class Tower(LocateAnything):
    def __init__(self, config, tensors):
        self.config = config
        self.tensors = {
            new + name: tensor
            for old, new in _AS_IN_LOCATE_ANYTHING.items()
            for name, tensor in under(tensors, old).items()
        }

    def _norm(self, name, x):
        """The projector, too, norms each patch alone."""
        return super()._norm(name, x.reshape(-1, self.config["vision_config"]["hidden_size"])).reshape(x.shape)


class KimiVl:
    def __init__(self, folder):
        config, tensors = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
        self.patch_limit = json.loads((folder / "preprocessor_config.json").read_text())["in_token_limit"]
        self.tower = Tower(config, tensors)
        self.decoder, report = transformers.DeepseekV3ForCausalLM.from_pretrained(
            None,
            config=transformers.DeepseekV3Config(**config["text_config"]),
            state_dict=under(tensors, "language_model."),
            output_loading_info=True,
        )
        assert not report["missing_keys"], report
        lines = map(str.split, (folder / "tiktoken.model").read_text().splitlines())
        self.ranks = {base64.b64decode(piece): int(rank) for piece, rank in lines}
        self.controls = {text: len(self.ranks) + index for index, text in enumerate(CONTROLS)}
        self.leads = []  # for each step, of the last expert that is chosen over the next
        self.decoder.model.layers[-1].mlp.register_forward_pre_hook(self._note_lead)

    def _note_lead(self, mixture, inputs):
        scores = (mixture.gate.weight @ inputs[0][0, -1]).sigmoid() + mixture.gate.e_score_correction_bias
        best = scores.topk(self.decoder.config.num_experts_per_tok + 1).values
        self.leads.append((best[-2] - best[-1]).item())

    def encode(self, text):
        for part in regex.split(f"({'|'.join(map(regex.escape, CONTROLS))})", text):
            if part in self.controls:
                yield self.controls[part]
                continue
            for word in map(str.encode, _SPLIT.findall(part)):
                pieces = [word] if word in self.ranks else [bytes([byte]) for byte in word]
                while joins := [
                    (self.ranks[a + b], at)
                    for at, (a, b) in enumerate(itertools.pairwise(pieces))
                    if a + b in self.ranks
                ]:
                    at = min(joins)[1]
                    pieces[at : at + 2] = [pieces[at] + pieces[at + 1]]
                yield from map(self.ranks.get, pieces)

    def image_rows(self, pixels):
        image = Image.fromarray(pixels)
        if (patches := (image.width // 14) * (image.height // 14)) > self.patch_limit:
            scale = math.sqrt(self.patch_limit / patches)
            image = image.resize([int(side * scale) for side in image.size], Image.BICUBIC)
        return self.tower.image_rows(np.pad(image, ((0, -image.height % 28), (0, -image.width % 28), (0, 0))))

    def answer(self, prompt, limit):
        text = "<|im_system|>system<|im_middle|>You are a helpful assistant<|im_end|><|im_user|>user<|im_middle|>"
        images, pad = [], "<|media_pad|>"
        for part in prompt:
            if not isinstance(part, str):
                images.append(self.image_rows(part))
                part = IMAGE.replace(pad, pad * len(images[-1]))
            text += part
        ids = torch.tensor([*self.encode(text + "<|im_end|><|im_assistant|>assistant<|im_middle|>")])
        rows = self.decoder.get_input_embeddings()(ids)
        if images:
            rows[ids == self.controls[pad]] = torch.cat(images)
        self.leads.clear()
        ends = [self.controls[END], self.controls["[EOS]"]]
        generated = greedy(self.decoder, limit, inputs_embeds=rows[None], eos_token_id=ends)
        answer = answer_of(ids.tolist(), self.controls[pad], *generated)
        # Rounding must not decide an expert either.
        return answer | {"min_margin": min(answer["min_margin"], round(10 * min(self.leads), 4))}
