"""The tool calls in an answer that is being written."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from visum.engine.options import Options
from visum.engine.reasoner import Reasoner
from visum.engine.results import ToolCall
from visum.engine.tools.options import callable_functions, must_call
from visum.engine.tools.parser import CallParser
from visum.engine.tools.support import tool_support
from visum.errors import RequestError
from visum.families.base import Family
from visum.text.call_formats import PLAIN, CallFormat
from visum.text.template import ChatTemplate

if TYPE_CHECKING:
    from visum.engine.constraints import Constraint


def open_caller(
    family: Family, template: ChatTemplate, options: Options, prompt_ids: Sequence[int], vocabulary: int
) -> "Caller | None":
    """None for a model that has no format of its own and need not call."""
    support = tool_support(family, template)
    if not (support or must_call(options)):
        return None
    return Caller(family, support.form if support else PLAIN, options, prompt_ids, vocabulary)


class Caller:
    """The answer is free until the model writes the token that opens a call. From there on it is only calls."""

    def __init__(
        self, family: Family, form: CallFormat, options: Options, prompt_ids: Sequence[int], vocabulary: int
    ) -> None:
        self._family, self._vocabulary = family, vocabulary
        self._functions = callable_functions(options)
        if self._functions and options.get("ignore_eos"):
            raise RequestError("an answer with tool calls must be able to end. Leave out ignore_eos.")
        parallel = options.get("parallel_tool_calls") is not False and isinstance(options["tool_choice"], str)
        self._tokens = {family.token(text): text for text in form.tokens}
        self._opening = next(iter(self._tokens), None)
        self._stop = family.tokenizer.id_of(form.stop_token) if form.stop_token else None
        self._parser = CallParser(form, self._functions)
        self._digest = hashlib.sha256(np.array(prompt_ids, np.int64).tobytes())
        self._held = ""
        self._has_begun = False
        self._ready: Constraint | None = None
        if self._functions:  # now, because a call begins on the engine's thread, which every other answer needs
            from visum.engine.tools.compiled import call_constraint

            self._ready = call_constraint(family, form, self._functions, vocabulary, parallel=parallel)
        self.constraint = self._ready if must_call(options) else None

    def allowed(self, reasoner: Reasoner) -> NDArray[np.bool_] | None:
        allowed = reasoner.allowed()
        if self.constraint or reasoner.is_open:
            return allowed
        if not self._functions:
            allowed = np.ones(self._vocabulary, np.bool_) if allowed is None else allowed
            allowed[self._opening] = False
        elif allowed is not None and not reasoner.has_begun:  # a schema holds for an answer that is no call
            allowed[self._opening] = True
        return allowed

    def accept(self, token: int, reasoner: Reasoner) -> bool:
        """Whether the token is part of a call. Any other is left to the reasoner."""
        if token in self._family.end_tokens or token == self._stop or reasoner.is_open:
            return False
        if self._ready and self.constraint is None and token == self._opening and not reasoner.has_begun:
            self.constraint = self._ready
            reasoner.constrain(self.constraint)
        if self.constraint is None or reasoner.comes_first(token):
            return False
        reasoner.accept(token)
        self._has_begun = True
        self._digest.update(b"%d " % token)
        if token in self._tokens:
            self._parser.push_token(self._tokens[token])
        else:
            self._parser.push(self._family.tokenizer.token_bytes(token))
        return True

    def asks_for_results(self, token: int) -> bool:
        return token == self._stop and self._has_begun

    def shown(self, text: str, *, last: bool) -> str:
        """White space is held back, since that before a call belongs to the format."""
        text = self._held + text
        shown = text if last and not self._has_begun else text.rstrip()
        self._held = text[len(shown) :]
        return shown

    def completed(self, *, last: bool) -> tuple[ToolCall, ...]:
        if self.constraint is None or not (last or self.constraint.is_complete):
            return ()
        return tuple(replace(call, id=call.id or self._new_id()) for call in self._parser.take())

    def _new_id(self) -> str:
        """From the prompt and the calls, so that the same answer is the same in every way."""
        self._digest.update(b"call")
        return f"call_{self._digest.hexdigest()[:24]}"
