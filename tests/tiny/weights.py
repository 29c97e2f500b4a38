"""Random tensors under transformers' names, scaled so that every step has a say in the answer."""

import zlib

import numpy as np

WIDTH, HEADS, KV_HEADS, FFN = 64, 4, 2, 96  # of every decoder
VISION_WIDTH, VISION_HEADS, VISION_FFN = 32, 2, 40


class Weights(dict):
    """Each tensor is seeded by the last words of its name, so a change of prefix changes no value."""

    def draw(self, name, *shape, scale=1.0, centre=0.0):
        random = np.random.RandomState(zlib.crc32(".".join(name.split(".")[-5:]).encode()))
        self[name] = np.asarray(centre + scale * random.standard_normal(shape), np.float32)

    def linear(self, name, outputs, inputs, bias=True, gain=1.0):
        self.draw(f"{name}.weight", outputs, inputs, scale=gain / inputs**0.5)
        if bias:
            self.draw(f"{name}.bias", outputs, scale=0.2)

    def norm(self, name, width, bias=True):
        self.draw(f"{name}.weight", width, scale=0.2, centre=1.0)
        if bias:
            self.draw(f"{name}.bias", width, scale=0.2)

    def tower(self, prefix, blocks, patch, positions, clip=False, naflex=False):
        width, embeddings = VISION_WIDTH, f"{prefix}embeddings."
        shape = (3 * patch**2,) if naflex else (3, patch, patch)
        self.draw(f"{embeddings}patch_embedding.weight", width, *shape, scale=1.5 / patch)
        self.draw(f"{embeddings}position_embedding.weight", positions + clip, width)
        self.draw(embeddings + ("class_embedding" if clip else "patch_embedding.bias"), width, scale=0.5)
        if clip:
            self.norm(f"{prefix}pre_layrnorm", width)
        for block in (f"{prefix}encoder.layers.{number}." for number in range(blocks)):
            for part in ("q", "k", "v", "out"):
                self.linear(f"{block}self_attn.{part}_proj", width, width, gain=1.3)
            self.norm(f"{block}layer_norm1", width)
            self.norm(f"{block}layer_norm2", width)
            self.linear(f"{block}mlp.fc1", VISION_FFN, width)
            self.linear(f"{block}mlp.fc2", width, VISION_FFN)
        self.norm(f"{prefix}post_layernorm", width)

    def attention(self, layer, output="o_proj", bias=False, gain=2.0):
        kv_width = WIDTH // HEADS * KV_HEADS
        self.linear(f"{layer}self_attn.q_proj", WIDTH, WIDTH, bias, gain)
        self.linear(f"{layer}self_attn.k_proj", kv_width, WIDTH, bias, gain)
        self.linear(f"{layer}self_attn.v_proj", kv_width, WIDTH, bias)
        self.linear(f"{layer}self_attn.{output}", WIDTH, WIDTH, False)

    def llama(self, prefix, layers, bias=False, gain=2.0):
        for layer in (f"{prefix}layers.{number}." for number in range(layers)):
            self.attention(layer, bias=bias, gain=gain)
            self.norm(f"{layer}input_layernorm", WIDTH, False)
            self.norm(f"{layer}post_attention_layernorm", WIDTH, False)
            self.linear(f"{layer}mlp.gate_proj", FFN, WIDTH, False)
            self.linear(f"{layer}mlp.up_proj", FFN, WIDTH, False)
            self.linear(f"{layer}mlp.down_proj", WIDTH, FFN, False)

    def lfm2(self, prefix, kinds):
        for number, kind in enumerate(kinds):
            layer = f"{prefix}layers.{number}."
            if kind == "conv":
                self.linear(f"{layer}conv.in_proj", 3 * WIDTH, WIDTH, False)
                self.draw(f"{layer}conv.conv.weight", WIDTH, 1, 3, scale=0.3)
                self.linear(f"{layer}conv.out_proj", WIDTH, WIDTH, False)
            else:
                self.attention(layer, "out_proj")
                for part in "qk":
                    self.draw(f"{layer}self_attn.{part}_layernorm.weight", WIDTH // HEADS, scale=0.2, centre=1.5)
            self.norm(f"{layer}operator_norm", WIDTH, False)
            self.norm(f"{layer}ffn_norm", WIDTH, False)
            for part, shape in (("w1", (FFN, WIDTH)), ("w3", (FFN, WIDTH)), ("w2", (WIDTH, FFN))):
                self.linear(f"{layer}feed_forward.{part}", *shape, False, 0.8)

    def vocabulary(self, tokenizer, end, embedding, norm, head=None, size=2.0, logits=3.5):
        """Readable tokens and the end token get the longer output rows, so that answers are mostly plain text.

        The final norm has both signs, or a tied head would repeat its input for ever. Like the real tables, these
        have more rows than there are tokens.
        """
        rows = vocabulary_rows(tokenizer)
        self.draw(f"{embedding}.weight", rows, WIDTH, scale=size)
        self.draw(f"{norm}.weight", WIDTH, scale=logits / size / WIDTH**0.5)
        if head:
            self.draw(f"{head}.weight", rows, WIDTH, scale=size)
        for token in range(rows):
            text = tokenizer.decode([token])
            readable = text and text.isascii() and text.isprintable()
            length = 1.3 if token == tokenizer.token_to_id(end) else 1 if readable else 0.4
            self[f"{head or embedding}.weight"][token] *= length


def vocabulary_rows(tokenizer):
    return (tokenizer.get_vocab_size() // 32 + 1) * 32
