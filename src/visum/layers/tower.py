"""The vision transformer and its projector, as programs."""

from dataclasses import dataclass
from typing import Literal

from visum.errors import ModelError
from visum.layers.weights import Weights
from visum.ops.backend import GRID_ROWS
from visum.ops.program import Activation, Attention, Gather, Interpolate, Linear, Norm, Program, Value
from visum.ops.tensor import Tensor


@dataclass(frozen=True, kw_only=True)
class TowerConfig:
    width: int
    heads: int
    patch: int
    table: tuple[int, int]  # rows and columns of the position table
    features: tuple[int, ...]  # hidden states to join; state k is the output of the first k blocks
    eps: float = 1e-6
    activation: Activation = "gelu_tanh"
    class_token: bool = False
    pre_norm: bool = False
    post_norm: bool = False
    interpolation: Literal["bilinear", "bicubic"] | None = None  # how the position table follows a view's grid
    antialias: bool = False
    rope_theta: float | None = None
    merge: int = 1  # each merge x merge block of patches becomes one row
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    std: tuple[float, ...] = (0.5, 0.5, 0.5)

    def __post_init__(self) -> None:
        if self.width % self.heads or (self.rope_theta and self.head_size % 4):
            raise ModelError(f"a vision width of {self.width} cannot be split into {self.heads} heads.")
        if len(self.mean) != 3 or len(self.std) != 3 or 0 in self.std:
            raise ModelError(f"the pixel mean {self.mean} and deviation {self.std} must be three usable numbers each.")

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    @property
    def blocks(self) -> int:
        return max(self.features)

    @property
    def first_patch_row(self) -> int:
        """The one place that says which of a view's rows are patches: all but the class token, if there is one."""
        return 1 if self.class_token else 0


@dataclass(frozen=True)
class ProjectorConfig:
    layers: tuple[str, ...]  # tensor names, without ".weight"
    activation: Activation = "gelu"  # between the layers
    norm_eps: float | None = None  # of a LayerNorm over the merged row, if there is one
    biased: bool = True


def position_table(tower: TowerConfig, weights: Weights) -> Tensor:
    """[class token and cells, width]; MoonViT stores it with the grid's shape."""
    name = "v.position_embd.weight"
    cells = tower.first_patch_row + tower.table[0] * tower.table[1]
    if name in weights and len(weights.tensors[name].shape) == 3:
        return weights.get(name, *tower.table, tower.width).reshape(cells, tower.width)
    return weights.get(name, cells, tower.width)


def record_positions(tower: TowerConfig, weights: Weights) -> Program | None:
    """The position embeddings of one grid. They are a stage of their own, so that they can run elsewhere."""
    if tower.interpolation is None:
        return None
    table = position_table(tower, weights).reshape(*tower.table, tower.width)
    program = Program()
    resized = Interpolate(Value(GRID_ROWS, tower.width), table, tower.interpolation, tower.antialias)
    program.outputs["positions"] = program.add(resized)
    return program


def record_encoder(tower: TowerConfig, projector: ProjectorConfig, weights: Weights, out_width: int) -> Program:
    program = Program()
    rotation = program.input("rotation", "patches", tower.head_size) if tower.rope_theta else None
    states = [_embed_patches(program, tower, weights)]
    for block in range(tower.blocks):
        states.append(_block(program, tower, weights, f"v.blk.{block}", states[-1], rotation))
    program.landmarks = {f"state {index}": state for index, state in enumerate(states)}

    features = tuple(states[index] for index in tower.features)
    if tower.post_norm:
        norm = weights.layer_norm("v.post_ln", tower.width, tower.eps)
        features = tuple(program.add(Norm(Value("patches", tower.width), x, norm)) for x in features)
    groups = program.input("groups", "tokens", tower.merge**2, integer=True)
    x = program.add(Gather(Value("tokens", groups.width * len(features) * tower.width), features, groups))
    program.outputs["rows"] = _project(program, projector, weights, x, out_width)
    return program


def _embed_patches(program: Program, tower: TowerConfig, weights: Weights) -> Value:
    patches = program.input("patches", "patches", 3 * tower.patch**2)
    positions = program.input("positions", "patches", tower.width)
    kernel = weights.get("v.patch_embd.weight", tower.width, 3, tower.patch, tower.patch)
    position_table(tower, weights)  # the encoder adds these two, but they are checked with the rest
    if tower.class_token:
        weights.get("v.class_embd", tower.width)
    # The class token is a blank patch whose position row carries the class vector, so such towers have no bias.
    biases = () if tower.class_token else (weights.get("v.patch_embd.bias", tower.width),)
    embed = Linear(
        Value("patches", tower.width),
        patches,
        (kernel.reshape(tower.width, patches.width),),
        biases,
        residual=positions,
    )
    x = program.add(embed)
    if tower.pre_norm:
        x = program.add(Norm(Value("patches", tower.width), x, weights.layer_norm("v.pre_ln", tower.width, tower.eps)))
    return x


def _block(
    program: Program, tower: TowerConfig, weights: Weights, name: str, x: Value, rotation: Value | None
) -> Value:
    width = tower.width
    projections = {f"{name}.attn_{part}": width for part in "qkv"}
    if f"{name}.attn_qkv.weight" in weights:
        projections = {f"{name}.attn_qkv": 3 * width}
    norm = weights.layer_norm(f"{name}.ln1", width, tower.eps)
    qkv = weights.linear(program, x, projections, biased=True, norm=norm)
    scale = tower.head_size**-0.5
    mixed = program.add(Attention(Value(x.rows, width), qkv, tower.heads, tower.head_size, scale, rotation))
    x = weights.linear(program, mixed, {f"{name}.attn_out": width}, biased=True, residual=x)
    norm = weights.layer_norm(f"{name}.ln2", width, tower.eps)
    hidden = weights.linear(program, x, {f"{name}.ffn_up": None}, biased=True, norm=norm, activation=tower.activation)
    return weights.linear(program, hidden, {f"{name}.ffn_down": width}, biased=True, residual=x)


def _project(program: Program, projector: ProjectorConfig, weights: Weights, x: Value, out_width: int) -> Value:
    norm = None if projector.norm_eps is None else weights.layer_norm("mm.input_norm", x.width, projector.norm_eps)
    *inner, last = projector.layers
    for name in inner:
        x = weights.linear(
            program, x, {name: None}, biased=projector.biased, norm=norm, activation=projector.activation
        )
        norm = None
    return weights.linear(program, x, {last: out_width}, biased=projector.biased, norm=norm)
