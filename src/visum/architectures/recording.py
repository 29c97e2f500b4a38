"""A model's forward passes, recorded once."""

from dataclasses import dataclass

from visum.architectures.decoder import Decoder
from visum.architectures.projector import Projector
from visum.architectures.tower import Tower
from visum.checkpoint.key_table import KeyTable
from visum.checkpoint.model_files import ModelFiles
from visum.errors import ModelError
from visum.layers.decoder_graph import DecoderGraph
from visum.layers.encoder_graph import EncoderGraph
from visum.layers.weights import Weights
from visum.ops.program import Program

_NAMED = 3  # unused tensors in a message


@dataclass(frozen=True)
class Recording:
    encoder: EncoderGraph
    decoder: DecoderGraph
    weights: Weights  # its `used` holds exactly the tensors that the model needs

    @property
    def stages(self) -> dict[str, Program]:
        resizer = {"positions": self.encoder.table_resizer} if self.encoder.table_resizer else {}
        return {"encode": self.encoder.program, **resizer, "decode": self.decoder.program}


def record(files: ModelFiles, tower: Tower, projector: Projector, decoder: Decoder, *others: KeyTable) -> Recording:
    weights = Weights(files.tensors, files.origin)
    encoder = EncoderGraph(weights, tower.patch, tower.mean, tower.std)
    rows = projector.forward(encoder, tower.forward(encoder), decoder.width)
    encoder.program.outputs["rows"] = rows.value
    if rows.width != decoder.image_width:
        given, taken = (width // decoder.width - 1 for width in (rows.width, decoder.image_width))
        raise ModelError(
            f"{files.origin}: the tower gives {given} DeepStack features, and the text model takes {taken}. "
            "Use the two files that were published together."
        )
    graph = DecoderGraph(weights, decoder.width, rows.width)
    graph.finish(decoder.forward(graph))

    parts = (tower, projector, decoder, *others)
    for name in (name for part in parts for name in part.held_tensors):
        weights.used[name] = weights.tensors[name]
    unused = [n for n in weights.tensors if n not in weights.used and not any(part.is_inert(n) for part in parts)]
    if unused:
        more = f" and {len(unused) - _NAMED} more" if len(unused) > _NAMED else ""
        raise ModelError(
            f"{files.origin} holds tensors that its settings do not call for: {', '.join(unused[:_NAMED])}{more}. "
            "Leaving them out could change the answer. Check that the settings belong to these weights."
        )
    return Recording(encoder, graph, weights)
