"""A request that reads its prompt once, and then every label's tokens on forks of that state."""

from visum.engine.caches import Caches
from visum.engine.decoder_runner import Prediction
from visum.engine.labels import TokenNode
from visum.engine.prompt import PreparedPrompt
from visum.engine.request import Phase, Request
from visum.ops.span import Span
from visum.ops.state import SequenceState

_ROWS = 64  # in a step: each has logits, and other answers wait for them
_FORK_BYTES = 256 << 20  # in a step


class Scoring(Request):
    """Fills in the `logprob` of a trie's nodes. Branches share a step, and a token that they share is read once."""

    def __init__(self, prompt: PreparedPrompt, root: TokenNode, caches: Caches, transient_tokens: int) -> None:
        super().__init__(prompt, caches, transient_tokens)
        self._root, self._scored = root, False
        self._unread: list[tuple[SequenceState, TokenNode]] = []  # a stack, so that few states are alive at once
        self._reading: list[tuple[SequenceState, list[TokenNode]]] = []  # its top, in the step that is under way

    @property
    def finished(self) -> bool:
        return self._scored

    def end(self) -> None:
        self._unread, self._reading = [], []
        super().end()

    def _answer_spans(self, prompt_end: Span | None) -> list[Span]:
        if prompt_end:
            self._reading = [(self.state, [self._root])]
            return [prompt_end]
        self._reading, spans, rows = [], [], _ROWS
        for state, node in reversed(self._unread[-self._most_forks() :]):
            run = [node]
            while len(run) < rows and len(branches := run[-1].branches) == 1:
                run += branches
            fork, ids = state.fork(state.length), [node.token for node in run]
            self._reading.append((fork, run))
            spans.append(Span(fork, ids, len(ids), positions=self.prompt.positions(fork.length, len(ids))))
            if not (rows := rows - len(ids)):
                break
        return spans

    def _take(self, predictions: list[list[Prediction]]) -> None:
        if self.phase is Phase.DECODE:
            del self._unread[-len(self._reading) :]
        for (state, run), rows in zip(self._reading, predictions, strict=True):
            for node, prediction in zip(run, rows, strict=True):
                prediction.check()
                for child in node.children.values():
                    child.logprob = node.logprob + prediction.logprob(child.token)
            self._unread += ((state, branch) for branch in run[-1].branches)
        self._reading, self._scored = [], not self._unread
        if self.phase is Phase.PREFILL:
            self._settle(snapshot=True)

    def _most_forks(self) -> int:
        """A fork that is written to gets its own last pages and recurrent arrays."""
        own = [self.state.recurrent, *(pages[-1] for pages in self.state.pages)]
        return max(_FORK_BYTES // sum(part.nbytes for part in own if part is not None), 1)
