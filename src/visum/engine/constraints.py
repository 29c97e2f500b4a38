"""Holding an answer to a JSON schema or a grammar, with llguidance."""

import copy
import json
import re
import warnings
import weakref
from typing import TYPE_CHECKING, Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from visum.engine.gbnf import GbnfError, to_lark
from visum.engine.parsing import as_schema
from visum.engine.schemas import Schema
from visum.errors import RequestError

if TYPE_CHECKING:
    from visum.engine.options import Options
    from visum.families.base import Family

LARGEST_CONSTRAINT = 256 * 1024  # characters of a schema's JSON or of a grammar
DEEPEST_SCHEMA = 64
# llguidance recurses along chains of rules and references, and a long one overflows the native stack.
MOST_PARTS = 1000
_GRAMMAR_PART = re.compile(r"::=|[:({\[]")
_LARK = re.compile(r"^[ \t]*(%llguidance\b|start[ \t]*:(?!:=))", re.MULTILINE)

_tokenizers: weakref.WeakKeyDictionary["Family", LLTokenizer] = weakref.WeakKeyDictionary()


class Constraint:
    def __init__(self, grammar: str, family: "Family", vocabulary: int, also_ends: int | None = None) -> None:
        """`grammar` is in llguidance's form. `also_ends` is one more end token."""
        self._vocabulary = vocabulary
        self._end_tokens = sorted(token for token in family.end_tokens if token < vocabulary)
        if family not in _tokenizers:
            size = max(vocabulary, family.tokenizer.size)
            _tokenizers[family] = LLTokenizer(family.tokenizer.to_json(), size, self._end_tokens[0])
        self._end_tokens += [] if also_ends is None else [also_ends]
        self._tokenizer, self._grammar = _tokenizers[family], grammar
        self._matcher = LLMatcher(self._tokenizer, grammar, log_level=0)
        self._forces = True
        self._check()
        self.tokens: list[int] = []  # those that the matcher has taken

    @property
    def is_complete(self) -> bool:
        """Whether the answer may end here."""
        return self._matcher.is_accepting()

    def copy(self) -> "Constraint":
        """One that goes its own way from here. It is much quicker than compiling again."""
        twin = copy.copy(self)
        twin._matcher, twin.tokens = self.copy_matcher(), self.tokens.copy()
        return twin

    def copy_matcher(self) -> LLMatcher:
        return self._matcher.deep_copy()

    def allowed(self) -> NDArray[np.bool_]:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        allowed = np.unpackbits(bits, count=self._vocabulary, bitorder="little").view(np.bool_)
        is_forced = self._forces and np.count_nonzero(allowed) == 1 and not self.is_complete
        if is_forced and not self._matcher.validate_tokens([int(allowed.argmax())]):
            self._stop_forcing()
            return self.allowed()
        allowed[self._end_tokens] = self.is_complete
        return allowed

    def accept(self, token: int) -> None:
        if token not in self._end_tokens:
            self.tokens.append(token)
            if not self._matcher.consume_token(token) and self._forces:
                self._stop_forcing()
            self._check()

    def _stop_forcing(self) -> None:
        """Go on with the same language, in any tokens that spell it.

        Where a grammar leaves no choice, llguidance allows only the usual tokens for that text, and in two cases then
        refuses them: a control token where only its text may stand, and a numbered token that has a twin among the
        byte tokens. Forcing is kept until then, since the usual tokens are those that the model knows.
        """
        rules = self._grammar
        if rules.startswith("{"):  # only Lark has the switch
            rules = f"start: %json {json.dumps(json.loads(rules)['grammars'][0]['json_schema'])}"
        self._matcher = LLMatcher(self._tokenizer, f'%llguidance {{"no_forcing": true}}\n{rules}', log_level=0)
        self._matcher.consume_tokens(self.tokens)
        self._forces = False

    def _check(self) -> None:
        if self._matcher.is_error():
            raise _refusal(self._matcher.get_error())


def constraint_source(options: "Options") -> str:
    """The grammar, or the schema as JSON, if it is within the limits. Quick at any size."""
    if (source := options.get("grammar")) is not None:
        parts = len(_GRAMMAR_PART.findall(source[:LARGEST_CONSTRAINT]))
    else:
        schema = dict(as_schema(options["schema"] or {}))
        parts = _count_schemas(schema)
        try:
            source = json.dumps(schema, ensure_ascii=False, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise _refusal(str(error)) from error
    if len(source) > LARGEST_CONSTRAINT:
        raise _refusal(f"it has {len(source):,} characters, and the limit is {LARGEST_CONSTRAINT:,}")
    if parts > MOST_PARTS:
        raise _refusal(f"it has {parts:,} subschemas, rules or groups, and the limit is {MOST_PARTS:,}")
    return source


def compile_grammar(options: "Options") -> str:
    """The options' schema or grammar (GBNF or Lark) in llguidance's form. Needs no model."""
    source = constraint_source(options)
    return _compile_rules(source) if "grammar" in options else _compile_schema(source)


def _compile_rules(source: str) -> str:
    try:
        grammar = LLMatcher.grammar_from_lark(source if _LARK.search(source) else to_lark(source, MOST_PARTS))
    except (GbnfError, UnicodeError) as error:
        raise _refusal(str(error)) from None
    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    if failed:
        raise _refusal(messages[0])
    return grammar


def _compile_schema(source: str) -> str:
    schema = Schema(json.loads(source))
    # Free white space lets a small model write line breaks for ever.
    defaults: Any = {"whitespace_pattern": "[ ]?", "coerce_one_of": True}
    try:
        grammar = LLMatcher.grammar_from_json_schema(json.dumps(schema.root), defaults=defaults)
    except ValueError as error:
        raise _refusal(str(error)) from error
    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    if failed:
        raise _schema_refusal(schema, messages[0])
    if schema.stray_keys:
        warnings.warn(
            f"the schema allows any JSON value, since {schema.stray_keys[0][:40]!r} is no keyword of JSON Schema. "
            'For fields, write {"type": "object", "properties": {...}, "required": [...]}.',
            stacklevel=2,
        )
    if schema.repeats_allowed:
        warnings.warn("the schema's uniqueItems is not enforced, so an array may repeat an item.", stacklevel=2)
    if schema.untagged_choice and any("oneOf" in message for message in messages):
        warnings.warn("the schema's oneOf is taken as anyOf, so an answer may fit several choices.", stacklevel=2)
    return grammar


def _schema_refusal(schema: Schema, problem: str) -> RequestError:
    if problem.startswith("Unimplemented keys"):
        keywords = re.findall(r'"(\w+)"', problem.splitlines()[0])
        placed = (f"{word} at {schema.places[word]}" if word in schema.places else word for word in keywords)
        return RequestError(
            f"the schema has unsupported keywords: {', '.join(placed)}. Leave them out, and check the answer later."
        )
    if re.search("look-?around", problem):
        pattern = re.search(r"in regex /(.*)/|error:\s+(.*)", problem)
        return RequestError(
            f"the schema's pattern {(pattern[1] or pattern[2])[:200] if pattern else ''} looks ahead or behind, as "
            "(?=, (?! and \\b do, which is unsupported. Write it without them, or leave it out."
        )
    return _refusal(problem)


def _count_schemas(schema: dict[str, Any]) -> int:
    """Objects and booleans, which are all that can be a schema."""
    level: list[Any] = [schema]
    schemas = values = 0
    for _ in range(DEEPEST_SCHEMA + 1):
        schemas += sum(isinstance(value, dict | bool) for value in level)
        nested = [v.values() if isinstance(v, dict) else v for v in level if isinstance(v, dict | list | tuple)]
        if not nested:
            return schemas
        if (values := values + sum(map(len, nested))) > LARGEST_CONSTRAINT:
            raise _refusal(f"it is longer than the limit of {LARGEST_CONSTRAINT:,} characters")
        level = [value for container in nested for value in container]
    raise _refusal(f"it is nested deeper than the limit of {DEEPEST_SCHEMA} levels")


def _refusal(cause: str) -> RequestError:
    return RequestError(f"the schema or grammar cannot be used: {' '.join(cause.split())[:300]}. Correct it.")
