"""The tiny models in PyTorch, in float32. Nothing here uses visum."""

import json

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file


def under(tensors, prefix):
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def answer_of(prompt_ids, placeholder, ids, logits):
    """`logits` has a row for each of the generated `ids`."""
    best = torch.cat(logits).log_softmax(-1).topk(2).values
    return {
        "prompt_ids": prompt_ids,
        "image_tokens": prompt_ids.count(placeholder),
        "output_ids": ids.tolist(),
        "logprobs": [round(value, 6) for value in best[:, 0].tolist()],
        "min_margin": round((best[:, 0] - best[:, 1]).min().item(), 4),
    }


def greedy(model, limit, **inputs):
    out = model.generate(
        **inputs, max_new_tokens=limit, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    return out.sequences[0, -len(out.logits) :], out.logits


class Transformers:
    def __init__(self, folder, processor=transformers.AutoProcessor, model=transformers.AutoModelForImageTextToText):
        self.processor = processor.from_pretrained(folder)
        self.model, report = model.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
        assert not report["missing_keys"], report

    def inputs(self, prompt):
        content = [
            {"type": "text", "text": part}
            if isinstance(part, str)
            else {"type": "image", "image": Image.fromarray(part)}
            for part in prompt
        ]
        return self.processor.apply_chat_template(
            [{"role": "user", "content": content}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )

    def answer(self, prompt, limit):
        inputs, placeholder = self.inputs(prompt), self.model.config.image_token_id
        return answer_of(inputs["input_ids"][0].tolist(), placeholder, *greedy(self.model, limit, **inputs))


class NanoLlava:
    """transformers' SigLIP and Qwen2, wired as the model's own code wires them."""

    def __init__(self, folder):
        config, tensors = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
        vision = transformers.SiglipVisionConfig(**config.pop("vision_config"), vision_use_head=False)
        self.tower = transformers.SiglipVisionModel(vision).eval()
        self.tower.load_state_dict(under(tensors, "model.vision_tower.vision_tower.vision_model."))
        width = config["hidden_size"]
        layers = torch.nn.Linear(vision.hidden_size, width), torch.nn.GELU(), torch.nn.Linear(width, width)
        self.projector = torch.nn.Sequential(*layers)
        self.projector.load_state_dict(under(tensors, "model.mm_projector."))
        del config["model_type"]
        self.decoder = transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**config)).eval()
        assert not self.decoder.load_state_dict(tensors, strict=False).missing_keys
        self.tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)

    def image_rows(self, pixels):
        height, width, _ = pixels.shape
        side = max(width, height)
        square = Image.new("RGB", (side, side), (127, 127, 127))
        square.paste(Image.fromarray(pixels), ((side - width) // 2, (side - height) // 2))
        values = torch.tensor(np.asarray(square.resize((384, 384), Image.BICUBIC))).permute(2, 0, 1) / 127.5 - 1
        return self.projector(self.tower(values[None], output_hidden_states=True).hidden_states[-2][0])

    def answer(self, prompt, limit):
        content = "".join(part if isinstance(part, str) else "<image>\n" for part in prompt)
        messages = [{"role": "user", "content": content}]
        text = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        first, *others = (self.tokenizer.encode(piece) for piece in text.split("<image>"))
        placeholder = len(self.tokenizer)  # the model has no such token; this is the id that visum reports
        ids = torch.tensor(first + [token for piece in others for token in [placeholder] * 729 + piece])
        rows = self.decoder.get_input_embeddings()(ids)
        if others:
            rows[ids == placeholder] = torch.cat([self.image_rows(p) for p in prompt if not isinstance(p, str)])
        generated = greedy(self.decoder, limit, inputs_embeds=rows[None], eos_token_id=self.tokenizer.eos_token_id)
        return answer_of(ids.tolist(), placeholder, *generated)
