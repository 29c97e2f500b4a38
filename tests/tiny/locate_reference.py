"""LocateAnything in PyTorch: MoonViT and parallel box decoding written out, around transformers' Qwen2.

NVIDIA's own code needs transformers 4. Nothing here uses visum, and nothing is cached between passes.
"""

import json
import math

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file
from torch.nn import functional

from tiny.references import answer_of, greedy, under

LIMIT = 20


class LocateAnything:
    def __init__(self, folder):
        self.config = json.loads((folder / "config.json").read_text())
        self.tensors = {name: t for file in folder.glob("*.safetensors") for name, t in load_file(file).items()}
        text = {key: value for key, value in self.config["text_config"].items() if key != "model_type"}
        self.decoder = transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**text)).eval()
        self.decoder.load_state_dict(under(self.tensors, "language_model."))
        self.tokenizer = transformers.Qwen2Tokenizer.from_pretrained(folder)
        self.id = self.tokenizer.convert_tokens_to_ids

    def _linear(self, name, x):
        return functional.linear(x, self.tensors[f"{name}.weight"].flatten(1), self.tensors[f"{name}.bias"])

    def _norm(self, name, x):
        return functional.layer_norm(x, x.shape[-1:], self.tensors[f"{name}.weight"], self.tensors[f"{name}.bias"])

    def image_rows(self, pixels):
        """For pictures under the patch limit."""
        vision = self.config["vision_config"]
        rows, columns = (2 * math.ceil(side / 28) for side in pixels.shape[:2])
        image = Image.fromarray(pixels).resize((14 * columns, 14 * rows), Image.BICUBIC)
        patches = (torch.tensor(np.asarray(image)) / 127.5 - 1).reshape(rows, 14, columns, 14, 3).permute(0, 2, 4, 1, 3)
        table = self.tensors["vision_model.patch_embed.pos_emb.weight"].permute(2, 0, 1)[None]
        x = self._linear("vision_model.patch_embed.proj", patches.reshape(rows * columns, -1))
        x = x + functional.interpolate(table, (rows, columns), mode="bicubic")[0].flatten(1).T
        heads = vision["num_attention_heads"]
        size = x.shape[1] // heads
        places = torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).flip(1)  # column, row
        angles = (places[:, None, :] * 1e4 ** (-torch.arange(0, size, 4) / size)[:, None]).flatten(1)

        def turn(vectors):
            pairs = torch.view_as_complex(vectors.unflatten(-1, (-1, 2)).contiguous())
            return torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)).flatten(-2)

        for block in (f"vision_model.encoder.blocks.{number}." for number in range(vision["num_hidden_layers"])):
            qkv = self._linear(f"{block}wqkv", self._norm(f"{block}norm0", x))
            q, k, v = qkv.reshape(-1, 3, heads, size).permute(1, 2, 0, 3)
            mixed = functional.scaled_dot_product_attention(turn(q)[None], turn(k)[None], v[None])[0]
            x = x + self._linear(f"{block}wo", mixed.transpose(0, 1).flatten(1))
            hidden = self._linear(f"{block}mlp.fc0", self._norm(f"{block}norm1", x))
            x = x + self._linear(f"{block}mlp.fc1", functional.gelu(hidden, approximate="tanh"))
        x = self._norm("vision_model.encoder.final_layernorm", x)
        x = x.reshape(rows // 2, 2, columns // 2, 2, -1).transpose(1, 2).reshape(rows * columns // 4, -1)
        return self._linear("mlp1.3", functional.gelu(self._linear("mlp1.1", self._norm("mlp1.0", x))))

    def _embed(self, ids):
        return self.decoder.get_input_embeddings()(torch.tensor(ids, dtype=torch.long))

    def _prompt(self, prompt):
        text, images = "<|im_start|>system\nYou are a helpful assistant.\n<|im_end|>\n<|im_start|>user\n", []
        for part in prompt:
            if not isinstance(part, str):
                images.append(self.image_rows(part))
                part = f"<image {len(images)}><img>{'<IMG_CONTEXT>' * len(images[-1])}</img>"
            text += part
        ids = self.tokenizer.encode(text + "<|im_end|>\n<|im_start|>assistant\n")
        rows = self._embed(ids)
        if images:
            rows[torch.tensor(ids) == self.id("<IMG_CONTEXT>")] = torch.cat(images)
        return ids, rows

    def answer(self, prompt):
        ids, rows = self._prompt(prompt)
        end = self.id("<|im_end|>")
        out, logits = greedy(self.decoder, LIMIT, inputs_embeds=rows[None], eos_token_id=end, use_cache=True)
        return answer_of(ids, self.id("<IMG_CONTEXT>"), out, logits) | {"output_text": self.tokenizer.decode(out)}

    def parallel_answers(self, prompt):
        _, rows = self._prompt(prompt)
        fast, _, fast_logprobs = self._decode(rows, hybrid=False)
        hybrid, steps, _ = self._decode(rows, hybrid=True)
        passes = {"slow": len(self.answer(prompt)["output_ids"]), "fast": len(fast_logprobs), "hybrid": len(steps)}
        found = {"fast_ids": fast, "hybrid_ids": hybrid, "forward_passes": passes}
        return found | {"fast_logprobs": fast_logprobs, "hybrid_steps": steps}

    def _decode(self, prompt_rows, hybrid):
        out, steps, logprobs, by_token = [], [], [], False
        while len(out) < LIMIT and out[-1:] != [self.id("<|im_end|>")]:
            rows = torch.cat([prompt_rows, self._embed(out)])
            if by_token:
                token = self.decoder(inputs_embeds=rows[None]).logits[0, -1].argmax().item()
                out.append(token)
                steps.append(["token", 1])
                by_token = token != self.id("</box>")
                if by_token and not (self._is_coordinate(token) or token == self.id("None")):
                    break
            else:
                odds = self._window(rows)
                logprobs.append([round(value, 6) for value in odds.max(1).values.log().tolist()])
                taken, by_token = self._take(self._frame(odds, hybrid), hybrid)
                out += taken
                steps.append(["window", len(taken)])
        return out[:LIMIT], steps, logprobs

    def _window(self, rows):
        count = len(rows)
        rows = torch.cat([rows, rows[-1:], self._embed([self.id("<text_mask>")] * 5)])
        sees = torch.ones(count + 6, count + 6).tril().bool()
        sees[count:] = True
        sees[count:, count - 1] = False
        mask = torch.zeros(sees.shape).masked_fill(~sees, -math.inf)[None, None]
        positions = torch.tensor([[*range(count), *range(count - 1, count + 5)]])
        logits = self.decoder(inputs_embeds=rows[None], attention_mask=mask, position_ids=positions).logits
        return logits[0, -6:].softmax(-1)

    def _is_coordinate(self, token):
        return self.config["coord_start_token_id"] <= token <= self.config["coord_end_token_id"]

    def _frame(self, odds, hybrid):
        box, box_end, none, null, end, label = self.id(["<box>", "</box>", "None", "<null>", "<|im_end|>", "<ref>"])
        best = odds.topk(5).indices.tolist()
        if odds[0, box] >= 0.7 and min(odds[1, none], odds[2, box_end]) > 0.2 and odds[3:5, null].min() > 0.1:
            return [box, none, box_end, null, null, null]
        numbers = [list(filter(self._is_coordinate, best[slot][:4])) for slot in range(1, 5)]
        if odds[5, [box_end, null, end]].sum() >= 0.2 and all(numbers):
            doubtful = [odds[slot, n[0]] < 0.9 and max(n) - min(n) > 60 for slot, n in enumerate(numbers, 1)]
            return [
                box,
                *(0 if hybrid and doubt else n[0] for doubt, n in zip(doubtful, numbers, strict=True)),
                box_end,
            ]
        words = [[token for token in tokens if not self._is_coordinate(token)] for tokens in best[1:]]
        if odds[0, label] >= 0.6 and all(words):
            return [label, *(tokens[0] for tokens in words)]
        return [tokens[0] for tokens in best]

    def _take(self, frame, hybrid):
        """The tokens to append, and whether decoding goes on token by token."""
        box, box_end, none, null, end, close = self.id(["<box>", "</box>", "None", "<null>", "<|im_end|>", "</ref>"])
        if frame[0] in (null, end):
            return [end], False
        if frame[:2] == [box, none]:
            return [box, none, box_end], False
        if frame[0] == box:
            count = [*map(self._is_coordinate, frame[1:5]), False].index(False)
            if count in (2, 4) and frame[count + 1] == box_end:
                return frame[: count + 2], False
            return (frame[: count + 1], True) if hybrid else (frame, False)
        frame = frame[: [*frame, null].index(null)]
        return frame[:-1] if frame[-2:] == [close, close] else frame, False
