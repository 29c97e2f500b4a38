"""Holding an answer to a JSON schema or a grammar, with llguidance."""

import json
import weakref

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from llguidance.gbnf_to_lark import any_to_lark
from numpy.typing import NDArray

from visum.engine.options import Options
from visum.errors import RequestError
from visum.families.base import Family

LARGEST_CONSTRAINT = 256 * 1024  # characters of a schema's JSON or of a grammar

_tokenizers: weakref.WeakKeyDictionary[Family, LLTokenizer] = weakref.WeakKeyDictionary()


class Constraint:
    def __init__(self, options: Options, family: Family, vocabulary: int) -> None:
        self._vocabulary = vocabulary
        self._end_tokens = sorted(token for token in family.end_tokens if token < vocabulary)
        grammar = compile_grammar(options)
        if family not in _tokenizers:
            size = max(vocabulary, family.tokenizer.size)
            _tokenizers[family] = LLTokenizer(family.tokenizer.to_json(), size, self._end_tokens[0])
        self._matcher = LLMatcher(_tokenizers[family], grammar, log_level=0)
        self._check()

    def allowed(self) -> NDArray[np.bool_]:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        allowed = np.unpackbits(bits, count=self._vocabulary, bitorder="little").view(np.bool_)
        allowed[self._end_tokens] = self._matcher.is_accepting()
        return allowed

    def accept(self, token: int) -> None:
        if token not in self._end_tokens:
            self._matcher.consume_token(token)
            self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise _refusal(self._matcher.get_error())


def compile_grammar(options: Options) -> str:
    """The options' schema or grammar (GBNF or Lark) in llguidance's form. Needs no model."""
    try:
        source = options.get("grammar") or ("" if "grammar" in options else json.dumps(dict(options["schema"] or {})))
        if len(source) > LARGEST_CONSTRAINT:
            raise _refusal(f"it has {len(source):,} characters, and the limit is {LARGEST_CONSTRAINT:,}")
        if "grammar" in options:
            grammar = LLMatcher.grammar_from_lark(any_to_lark(source))
        else:
            # Free white space lets a small model write line breaks for ever.
            grammar = LLMatcher.grammar_from_json_schema(source, defaults={"whitespace_pattern": "[ ]?"})
    except RequestError:
        raise
    except Exception as error:  # the GBNF reader raises plain Exceptions
        raise _refusal(str(error)) from error
    if problem := LLMatcher.validate_grammar(grammar):
        raise _refusal(problem)
    return grammar


def _refusal(cause: str) -> RequestError:
    return RequestError(f"the schema or grammar cannot be used: {cause.strip().splitlines()[0][:300]}. Correct it.")
