"""An answer in the making: which token comes next, its text, and when to stop."""

from collections import Counter, deque
from typing import TYPE_CHECKING

from visum.engine.confidence import Confidence
from visum.engine.decoder_runner import Prediction
from visum.engine.generation import LogitRules, check_sampler, default_limit
from visum.engine.loops import LoopGuard
from visum.engine.options import Options
from visum.engine.reasoner import Reasoner
from visum.engine.results import FinishReason, Piece, Token, ToolCall
from visum.engine.sampling import Sampler, likeliest
from visum.engine.thinking import Thinking
from visum.errors import RequestError
from visum.families.base import Family
from visum.text.stops import StopScanner

if TYPE_CHECKING:
    from visum.engine.tools.caller import Caller


class Writer:
    def __init__(
        self,
        family: Family,
        options: Options,
        prompt_ids: list[int],
        room: int,
        vocabulary: int,
        thinking: Thinking,
        caller: "Caller | None" = None,
    ) -> None:
        """`room` is how many tokens the context has left."""
        self._family = family
        limit = options.get("max_tokens")
        most = default_limit(family.generation, len(prompt_ids)) if limit is None else limit
        self._limit = room if most is None else min(most, room)
        self._guard = LoopGuard(self._limit) if limit is None else None
        self._alternatives = options.get("top_logprobs") or 0
        self._special = bool(options.get("special"))
        self._decoded_length = 0
        self._control_spans: list[tuple[int, int]] = []  # where the text has a token that only `special` shows
        self._decoder = family.tokenizer.text_decoder()
        self._stop_strings = options.get("stop") or ()
        self._stops = StopScanner(self._stop_strings, include=bool(options.get("include_stop")))
        self.caller = caller
        constraint = caller.constraint if caller else None
        if constraint is None and options.keys() & {"schema", "grammar"}:
            from visum.engine.constraints import Constraint, compile_grammar

            constraint = Constraint(compile_grammar(options), family, vocabulary)
        self.reasoner = Reasoner(family, thinking, constraint, vocabulary, options.get("reasoning_budget"))
        check_sampler(family.generation, options)
        rules = LogitRules(family.generation, prompt_ids, vocabulary, family.end_tokens)
        if rules and (mode := options.get("decode")) in ("fast", "hybrid"):
            raise RequestError(f"{mode} decoding cannot honour {family.generation.origin}. Use verified or slow.")
        top_p_first = family.top_p_first
        self.sampler = Sampler(options, prompt_ids, vocabulary, family.end_tokens, top_p_first, rules)
        self.confidence = Confidence(family) if "schema" in options else None
        self.ids: list[int] = []
        self.logprobs: list[float] = []
        self.texts: list[str] = []
        self.thoughts: list[str] = []
        self.tool_calls: list[ToolCall] = []
        self.stop_string: str | None = None
        self.unread: deque[Piece] = deque()
        self.drafted: Counter[str] = Counter()  # tokens, by drafter
        self.accepted: Counter[str] = Counter()
        self.finish_reason: FinishReason | None = None if self._limit else "length"

    @property
    def room(self) -> int:
        """The most tokens that may still be written."""
        return self._limit - len(self.ids)

    def choose(self, prediction: Prediction) -> int:
        prediction.check()  # here, and not for a whole pass: what follows a wrong draft token does not count
        allowed = self.caller.allowed(self.reasoner) if self.caller else self.reasoner.allowed()
        token = self.sampler.choose(prediction, self.ids, allowed)
        if self.confidence:
            self.confidence.note(token, prediction.logits, allowed)
        return token

    def write(self, token: int, prediction: Prediction, *, ends: bool | None = None) -> bool:
        """Append a token, and say whether the answer goes on. `ends` overrides the test for an end token."""
        family, tokenizer = self._family, self._family.tokenizer
        in_call = self.caller is not None and self.caller.accept(token, self.reasoner)
        if not in_call:
            self.reasoner.accept(token)
        is_end = token in family.end_tokens or bool(self.caller and self.caller.asks_for_results(token))
        self.ids.append(token)
        hidden = is_end or (tokenizer.is_control(token) and tokenizer.piece_of(token) not in family.answer_tokens)
        marker = self.reasoner.stand_in(token)
        if in_call:
            hidden, (thought, decoded) = False, self.reasoner.split(self._decoder.flush(), last=True)
        elif marker:
            thought, decoded = self.reasoner.split(self._decoder.flush() + marker)
        else:
            thought, decoded = self.reasoner.split("" if hidden and not self._special else self._decoder.push(token))
        self._decoded_length += len(decoded)
        if hidden and decoded and not marker:
            spelling = tokenizer.token_bytes(token).decode(errors="replace")
            self._control_spans.append((self._decoded_length - len(spelling), self._decoded_length))
        text = self._stops.push(decoded) + (self._stops.flush() if in_call else "")

        reason: FinishReason | None = None
        is_stop = hidden and tokenizer.piece_of(token) in self._stop_strings  # the text would never show it
        is_stop = is_stop and not (marker or self.reasoner.is_open)
        if self._stops.stopped or is_stop or (is_end if ends is None else ends):
            reason = "stop"
        elif self._guard and self._guard.trips(token):
            reason = "loop"
        elif len(self.ids) == self._limit:
            reason = "length"
        if reason and not self._stops.stopped:
            last_thought, decoded = self.reasoner.split(self._decoder.flush(), last=True)
            thought += last_thought
            text += self._stops.push(decoded)
            text += self._stops.flush()
            reason = "stop" if self._stops.stopped else reason

        calls: tuple[ToolCall, ...] = ()
        if self.caller:
            text, calls = self.caller.shown(text, last=bool(reason)), self.caller.completed(last=bool(reason))
            self.tool_calls += calls

        top = likeliest(prediction.logits, self._alternatives).tolist() if self._alternatives else ()
        chosen, *alternatives = (Token(t, tokenizer.token_bytes(t), prediction.logprob(t)) for t in (token, *top))
        self.logprobs.append(chosen.logprob)
        self.texts.append(text)
        self.thoughts.append(thought)
        self.unread.append(Piece(text, chosen, tuple(alternatives), thought, calls))
        self.stop_string = self._stops.found or (tokenizer.piece_of(token) if is_stop else None)
        self.finish_reason = reason
        return reason is None

    def message_text(self) -> str:
        """The text as a later prompt takes it back: without the tokens that `special` added to it."""
        text = "".join(self.texts)
        starts = [0, *(end for _, end in self._control_spans)]
        ends = [*(start for start, _ in self._control_spans), len(text)]
        return "".join(text[start:end] for start, end in zip(starts, ends, strict=True))
