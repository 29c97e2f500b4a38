"""The constraint on a set of tools' calls. Apps send the same tools in every turn, so the latest are kept."""

import json
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any
from weakref import WeakKeyDictionary, ref

from visum.engine.constraints import Constraint
from visum.engine.tools.grammar import call_grammar, unforced_if_spelling
from visum.errors import RequestError
from visum.families.base import Family
from visum.text.call_formats import CallFormat

_KEPT = 4  # for each model
_compilers: WeakKeyDictionary[Family, Callable[..., tuple[Constraint, bool]]] = WeakKeyDictionary()


def call_constraint(
    family: Family, form: CallFormat, functions: Sequence[Mapping[str, Any]], vocabulary: int, *, parallel: bool
) -> Constraint:
    if family not in _compilers:
        _compilers[family] = lru_cache(_KEPT)(partial(_compile, ref(family)))
    constraint, loose = _compilers[family](form, json.dumps(functions), vocabulary, parallel)
    if loose:
        warnings.warn("the tools' patterns, lengths and ranges are too intricate to enforce.", stacklevel=2)
    return constraint.copy()


def _compile(
    owner: ref[Family], form: CallFormat, functions: str, vocabulary: int, parallel: bool
) -> tuple[Constraint, bool]:
    """Also says whether it had to be loosened. The family is held weakly, so that its entries leave with it."""
    family = owner()
    assert family
    tokens = {text: family.token(text) for text in form.tokens}
    stop = family.tokenizer.id_of(form.stop_token) if form.stop_token else None
    markers = [text for text, control in family.tokenizer.added.values() if control or text.startswith("<")]

    def compiled(*, loose: bool) -> tuple[Constraint, bool]:
        grammar = call_grammar(form, tokens, json.loads(functions), parallel=parallel, loose=loose)
        return Constraint(unforced_if_spelling(grammar, markers), family, vocabulary, also_ends=stop), loose

    try:
        return compiled(loose=False)
    except RequestError:  # limits that compile one by one can be too much together
        return compiled(loose=True)
