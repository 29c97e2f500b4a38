"""The likely cause of the first difference. Each explanation may assume that all earlier stages match."""

from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import groupby

import numpy as np

from visum.families.base import Family
from visum.ops.program import Interpolate
from visum.ops.span import IMAGE_ROW
from visum.ops.tensor import Floats
from visum.verify.file_differences import damaged_tensor
from visum.verify.pixel_causes import pixel_cause, size_cause
from visum.verify.stages import Stage, centred_logits, left_out
from visum.verify.tolerances import ANSWER, DEEPSTACK, IDS, LOGITS, PATCHES, PIXELS, POSITIONS, ROWS
from visum.verify.trace import Trace, relative_error, row_errors

_SHOWN_EDITS, _SHOWN_CHARACTERS = 3, 60
_SUBTLE = 0.02  # a relative error below this is a near miss, not other data


@dataclass(frozen=True)
class Evidence:
    family: Family
    source: Family  # the checkpoint as visum reads it; the same object if it is what runs
    found: Trace
    expected: Trace

    def cause(self, stage: Stage) -> str:
        if stage.name == IDS:
            return self._ids()
        tower, source, found, expected = self.family.tower, self.source.tower, self.found, self.expected
        if stage.name == PIXELS and not np.isnan(stage.error):
            return self._sizes() or pixel_cause(found.views, expected.views, tower.mean, tower.std)
        if stage.name == ROWS and found.features and expected.features and found.features != expected.features:
            own, theirs = (", ".join(map(str, states)) for states in (found.features, expected.features))
            return f"the wrong feature layer: visum projects the output of block {own}, and the reference {theirs}"
        suspects = {LOGITS if stage.name == ANSWER else stage.name, *left_out(found, expected)}
        if damage := damaged_tensor(self.family, self.source, suspects):
            return f"{damage}. The file is damaged, or comes from another checkpoint"
        if np.isnan(stage.error):
            return "values are not numbers from here on: a weight is damaged, or the arithmetic overflowed"
        if stage.name == DEEPSTACK:
            return "other blocks of the tower are tapped for DeepStack, or their mergers differ"
        if np.isinf(stage.error):
            return f"{stage.detail}: a class token or padding is kept on one side only, or values overflowed"
        if stage.name == POSITIONS:
            return self._positions(stage)
        if stage.name == PATCHES:
            if not expected.normalised and not np.allclose((tower.mean, tower.std), (source.mean, source.std)):
                return "the pixels are normalised differently, which this reference does inside its tower"
            return "the patch kernel reads its pixels in another order, or its bias or the norm after it differs"
        if stage.name == ROWS:
            return self._rows(stage)
        if stage.name == LOGITS:
            return self._logits(stage)
        if stage.name == ANSWER:
            return "only later tokens differ: the KV cache, the recurrent state or the positions of new tokens"
        if stage.error < _SUBTLE:
            return "a near miss in this block: the kind of GELU, a norm's epsilon, or a kernel that loses precision"
        return "this block's attention (heads, scale, rotation, windows) or its MLP differs"

    def _sizes(self) -> str | None:
        return size_cause(self.found.views, self.expected.views, self.family.tower.patch * self.family.projector.merge)

    def _ids(self) -> str:
        found, expected = self.found.ids, self.expected.ids
        if (count := found.count(IMAGE_ROW)) != (their_count := expected.count(IMAGE_ROW)):
            reason = (
                self._sizes() or "the views agree, so a class token, padding or line-end rows are counted otherwise"
            )
            return f"the picture takes {count} tokens, and in the reference {their_count}; {reason}"
        own, theirs = _short_runs(found), _short_runs(expected)
        changes = SequenceMatcher(None, own, theirs).get_opcodes()
        edits = [(own[a:b], theirs[c:d]) for kind, a, b, c, d in changes if kind != "equal"]
        if not edits:
            return self._sizes() or "the image rows are shared out differently among the views"
        listed = "; ".join(self._edit(*edit) for edit in edits[:_SHOWN_EDITS])
        listed += f"; and {len(edits) - _SHOWN_EDITS} more" if len(edits) > _SHOWN_EDITS else ""
        if found == self.expected.file_ids:
            return (
                "transformers' tokenizer class does not split this text as the checkpoint's tokenizer.json says, "
                f"and visum does: {listed}"
            )
        if b"".join(map(self._bytes, own)) == b"".join(map(self._bytes, theirs)):
            if any(self.family.tokenizer.is_control(token) for _, tokens in edits for token in tokens):
                return f"a control token in the prompt is only text to visum, and a token to the reference: {listed}"
            return f"the same text is split into other tokens, so the tokenizers' rules differ: {listed}"
        return f"the chat template or the tokens around the picture differ: {listed}"

    def _edit(self, own: list[int], theirs: list[int]) -> str:
        if own and theirs:
            return f"visum has {self._spelt(own)} for {self._spelt(theirs)}"
        return f"visum adds {self._spelt(own)}" if own else f"visum lacks {self._spelt(theirs)}"

    def _bytes(self, token: int) -> bytes:
        return b"[image rows]" if token == IMAGE_ROW else self.source.tokenizer.token_bytes(token)

    def _spelt(self, tokens: list[int]) -> str:
        text = " ".join(repr(self._bytes(token).decode(errors="replace")) for token in tokens)
        return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}..."

    def _positions(self, stage: Stage) -> str:
        found, expected, graph = self.found.positions, self.expected.positions, self.family.record().encoder
        assert found is not None and expected is not None
        if moved := _moved_rows(found, expected, stage.tolerance):
            return moved
        resize = graph.table_resizer.ops[0] if graph.table_resizer else None
        if not isinstance(resize, Interpolate):
            return "the position table is indexed differently, or the class token is in another place"
        table, grids = (
            resize.table.shape[:2],
            [np.floor_divide(view.shape[:2], graph.patch) for view in self.found.views],
        )
        shrunk = np.repeat([np.less(grid, table).any() for grid in grids], np.prod(grids, axis=1))
        wrong = row_errors(found, expected) > stage.tolerance
        if not wrong[~shrunk].any():
            return (
                f"the {table[1]}x{table[0]} position table is wrong where it is reduced, "
                f"so one side resizes it without antialiasing{', or aligns its corners otherwise' * bool(shrunk.all())}"
            )
        return "the position table is resized with another filter or corner alignment"

    def _rows(self, stage: Stage) -> str:
        if moved := _moved_rows(self.found.rows, self.expected.rows, stage.tolerance):
            return moved
        wrong = np.flatnonzero(row_errors(self.found.rows, self.expected.rows) > stage.tolerance)
        if len(wrong) < len(self.found.rows) / 2:
            return f"only {len(wrong)} rows differ, from row {wrong[0]}: line-end rows, or the layout of tiles"
        if stage.error < _SUBTLE:
            return "a near miss in the projector: the kind of GELU, or a norm's epsilon"
        if self.family.projector.merge > 1:
            return "patches are shifted or merged in another order, or a norm before the projector differs"
        return "the tower's final norm is applied on one side only, or the projector differs"

    def _logits(self, stage: Stage) -> str:
        own, theirs = (logits[:1] for logits in centred_logits(self.found, self.expected))
        scale = float(np.linalg.norm(own) / np.linalg.norm(theirs))
        if scale and relative_error(own / scale, theirs) <= stage.tolerance:
            return f"visum's logits are {scale:.3g} times the reference's: the logit scale differs"
        return (
            "the decoder differs: its rope base, the picture's positions, what each row sees, "
            "the order of Q and K rows, a multiplier or a norm's epsilon"
        )


def _short_runs(ids: list[int]) -> list[int]:
    """With one id for each run of image rows."""
    return [token for key, run in groupby(ids) for token in ([key] if key == IMAGE_ROW else run)]


def _moved_rows(found: Floats, expected: Floats, tolerance: float) -> str | None:
    if np.median(row_errors(found, expected)) > tolerance:
        for shift in (1, -1, 2, -2):
            if np.median(row_errors(found, np.roll(expected, -shift, axis=0))) <= tolerance:
                return (
                    f"the rows are shifted by {abs(shift)}: visum's row i is the reference's row i{shift:+}, "
                    "as when a class token is skipped or kept by mistake"
                )
    # Only where rounding is slight: sorted values of unrelated rows are close too.
    if relative_error(np.sort(found, axis=0), np.sort(expected, axis=0)) <= min(tolerance, 1e-3):
        return "the same rows are in another order"
    return None
