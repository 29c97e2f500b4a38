"""The language model as a program: Llama, with the options that make it Qwen2, Granite or LFM2."""

from dataclasses import dataclass

from visum.errors import ModelError
from visum.layers.weights import Weights
from visum.ops.program import CachedAttention, Embed, Gather, Linear, Program, Rank, ShortConv, Value


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    architecture: str  # llama, qwen2, granite or lfm2
    width: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    eps: float
    rope_theta: float
    context: int
    tied: bool  # the embedding table is the output head too
    qkv_bias: bool = False
    head_norms: bool = False
    conv_layers: frozenset[int] = frozenset()  # these mix with a short convolution, not with attention
    conv_taps: int = 3
    embedding_scale: float = 1.0
    attention_scale: float | None = None  # by default head_size ** -0.5
    residual_scale: float = 1.0
    logit_divisor: float = 1.0
    sliding_window: int | None = None  # not computed: no context may be longer, so that it hides nothing

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads or self.head_size % 2 or self.head_size < 2:
            heads = f"{self.heads} heads of size {self.head_size} over {self.kv_heads} key heads"
            raise ModelError(f"a decoder cannot have {heads}. Download or convert the model again.")
        if self.rope_theta <= 0 or self.logit_divisor <= 0:
            raise ModelError("the decoder's rope base and logit scale must be positive. Convert the model again.")


def record_decoder(config: DecoderConfig, weights: Weights) -> Program:
    program = Program()
    width = config.width
    table = weights.get("token_embd.weight", None, width)
    ids = program.input("ids", "rows", 1, integer=True)
    image_rows = program.input("image_rows", "image rows", width)
    rotation = program.input("rotation", "rows", config.head_size)
    wanted = program.input("wanted", "wanted", 1, integer=True)

    x = program.add(Embed(Value("rows", width), ids, table, image_rows, config.embedding_scale))
    for layer in range(config.layers):
        name = f"blk.{layer}"
        convs_before = sum(other < layer for other in config.conv_layers)
        if layer in config.conv_layers:
            mixed, output = _convolve(program, config, weights, name, x, convs_before), "shortconv.out_proj"
        else:
            mixed, output = _attend(program, config, weights, name, x, rotation, layer - convs_before), "attn_output"
        if layer == config.layers - 1:  # no later op mixes rows, so only those whose logits are wanted go on
            x, mixed = (program.add(Gather(Value("wanted", value.width), (value,), wanted)) for value in (x, mixed))
        x = weights.linear(program, mixed, {f"{name}.{output}": width}, scale=config.residual_scale, residual=x)
        norm = weights.rms_norm(f"{name}.ffn_norm", width, config.eps)
        gate_and_up = dict.fromkeys([f"{name}.ffn_gate", f"{name}.ffn_up"])
        hidden = weights.linear(program, x, gate_and_up, norm=norm, activation="silu", gated=True)
        x = weights.linear(program, hidden, {f"{name}.ffn_down": width}, scale=config.residual_scale, residual=x)

    head = table if config.tied else weights.get("output.weight", *table.shape)
    norm = weights.rms_norm("output_norm", width, config.eps)
    logits = program.add(Linear(Value("wanted", head.shape[0]), x, (head,), norm=norm, scale=1 / config.logit_divisor))
    program.outputs = {"logits": logits, "ranks": program.add(Rank(Value("wanted", 2), logits))}
    return program


def _attend(
    program: Program, config: DecoderConfig, weights: Weights, name: str, x: Value, rotation: Value, index: int
) -> Value:
    size = config.head_size
    heads = {"q": config.heads, "k": config.kv_heads, "v": config.kv_heads}
    projections = {f"{name}.attn_{part}": count * size for part, count in heads.items()}
    norm = weights.rms_norm(f"{name}.attn_norm", x.width, config.eps)
    qkv = weights.linear(program, x, projections, biased=config.qkv_bias, norm=norm)
    head_norms = [weights.rms_norm(f"{name}.attn_{part}_norm", size, config.eps) for part in "qk" if config.head_norms]
    scale = size**-0.5 if config.attention_scale is None else config.attention_scale
    out = Value(x.rows, config.heads * size)
    return program.add(
        CachedAttention(out, qkv, rotation, index, config.heads, config.kv_heads, size, scale, *head_norms)
    )


def _convolve(program: Program, config: DecoderConfig, weights: Weights, name: str, x: Value, index: int) -> Value:
    norm = weights.rms_norm(f"{name}.attn_norm", x.width, config.eps)
    thirds = weights.linear(program, x, {f"{name}.shortconv.in_proj": 3 * x.width}, norm=norm)
    kernel = weights.get(f"{name}.shortconv.conv.weight", x.width, config.conv_taps)
    return program.add(ShortConv(Value(x.rows, x.width), thirds, kernel, index))
