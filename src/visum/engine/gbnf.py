"""llama.cpp's GBNF, rewritten in llguidance's Lark. llguidance's own reader takes only a part of the language.

Each rule and each group becomes a definition. One that is not recursive, even by way of others, is a regular
expression, and becomes a terminal. llguidance's lexer matches those exactly and quickly, but between terminals it
takes the longest match and never goes back.
"""

import json
import re
from dataclasses import dataclass, field

_NAME = re.compile(r"[\w-]+")
_SPACE = re.compile(r"(?:[ \t]+|#[^\r\n]*)*")
_SPACE_AND_BREAKS = re.compile(r"(?:[ \t\r\n]+|#[^\r\n]*)*")
_CHARACTER = re.compile(r'\\(?:x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|([trn\\"\[\]-]))|([^\\])')
_REPETITION = re.compile(r"[*+?]|\{\s*([0-9]{1,9})\s*(?:(,)\s*([0-9]{1,9})?\s*)?\}")
_TOKEN = re.compile(r"(!?)<(?:\[([0-9]+(?:-[0-9]+)?(?:,[0-9]+(?:-[0-9]+)?)*)\]|[^<>\s]+)>")
_ESCAPES = {"t": "\t", "r": "\r", "n": "\n"}
_SURROGATES = range(0xD800, 0xE000)
_DEEPEST = 200


class GbnfError(Exception):
    """A mistake in a grammar, with its line."""


@dataclass(eq=False)
class _Rule:
    number: int
    pieces: list["str | _Rule"] = field(default_factory=list)  # Lark text and references; none until it is defined
    owner: "_Rule | None" = None  # for a group, the rule that it is in
    has_tokens: bool = False


def to_lark(text: str, most_rules: int) -> str:
    rules, root = _Reader(text.removeprefix("\ufeff"), most_rules).read()
    uses = {rule: {piece for piece in rule.pieces if isinstance(piece, _Rule)} for rule in rules}
    regular: set[_Rule] = set()
    while found := [rule for rule in rules if rule not in regular and not rule.has_tokens and uses[rule] <= regular]:
        regular.update(found)

    def spelt(piece: str | _Rule) -> str:
        if isinstance(piece, str):
            return piece
        return f"{'R' if (piece.owner or piece) in regular else 'r'}{piece.number}"

    lines = (f"{spelt(rule)}: {' '.join(map(spelt, rule.pieces))}" for rule in rules)
    return "\n".join([f"start: {spelt(root)}", *lines])


class _Reader:
    def __init__(self, text: str, most_rules: int) -> None:
        self._text, self._at, self._most_rules = text, 0, most_rules
        self._rules: list[_Rule] = []
        self._named: dict[str, tuple[_Rule, int]] = {}  # with the place where the name first stands

    def read(self) -> tuple[list[_Rule], _Rule]:
        while self._match(_SPACE_AND_BREAKS) and self._at < len(self._text):
            if not (name := self._match(_NAME)) or not (self._match(_SPACE) and self._take("::=")):
                raise self._error("a rule should start here, as `name ::=` (to continue one, end the line with |)")
            self._match(_SPACE_AND_BREAKS)
            self._define(self._rule(name[0]), depth=0)
            if self._next not in ("", "\r", "\n"):
                raise self._error(f"{self._next!r} is unexpected (text goes in double quotes)")
        for missing, (rule, place) in self._named.items():
            if not rule.pieces:
                self._at = place
                raise self._error(f"the rule {missing} is used and never defined")
        if "root" not in self._named:
            raise GbnfError("there is no rule named root, where a GBNF grammar starts")
        return self._rules, self._named["root"][0]

    def _define(self, rule: _Rule, depth: int) -> None:
        """Read alternatives. Only inside brackets, or after a bar, do they go on past a line's end."""
        if depth > _DEEPEST:
            raise self._error(f"it is nested too deeply, past {_DEEPEST} levels")
        space = _SPACE_AND_BREAKS if depth else _SPACE
        rule.pieces = []
        while True:
            before = len(rule.pieces)
            while item := self._item(rule, depth):
                suffix = ""
                while self._match(space) and (repetition := self._match(_REPETITION)):
                    if suffix:  # Lark takes one to an item
                        item = self._new(rule, [item, suffix])
                    suffix = self._suffix(repetition)
                    if suffix == "{0,0}":
                        item, suffix = '""', ""
                rule.pieces += [item, suffix] if suffix else [item]
            if len(rule.pieces) == before:
                rule.pieces.append('""')
            if not self._take("|"):
                return
            rule.pieces.append("|")
            self._match(_SPACE_AND_BREAKS)

    def _item(self, rule: _Rule, depth: int) -> str | _Rule | None:
        if self._take('"'):
            codes = []
            while not self._take('"'):
                codes.append(self._character('"'))
            if any(code in _SURROGATES for code in codes):
                raise self._error("a surrogate is no character (write one past U+FFFF as \\UXXXXXXXX)")
            return json.dumps("".join(map(chr, codes)))
        if self._take("["):
            return self._class()
        if self._take("."):
            return "/(?s:.)/"
        if self._take("("):
            group = self._new(rule, [])
            self._match(_SPACE_AND_BREAKS)
            self._define(group, depth + 1)
            if not self._take(")"):
                raise self._error("a ) is missing")
            return group
        if token := self._match(_TOKEN):
            if token[1] and not token[2]:
                raise self._error(f"{token[0]} is unsupported (give the token's number, as !<[123]>)")
            group = self._new(rule, [f"<[^{token[2]}]>" if token[1] else token[0]])
            group.has_tokens = True
            return group
        return self._rule(name[0]) if (name := self._match(_NAME)) else None

    def _class(self) -> str:
        negated, ranges = self._take("^"), []
        while not self._take("]"):
            first = last = self._character("]")
            if not self._text.startswith("-]", self._at) and self._take("-"):
                last = self._character("]")
            if last < first:
                raise self._error("a range runs backwards (for a hyphen itself, write \\-)")
            first = _SURROGATES.stop if first in _SURROGATES else first
            last = _SURROGATES.start - 1 if last in _SURROGATES else last
            if first <= last:
                ranges.append(f"\\x{{{first:x}}}-\\x{{{last:x}}}")
        if not ranges:
            raise self._error("the brackets hold no character")
        return f"/[{'^' * negated}{''.join(ranges)}]/"

    def _character(self, closing: str) -> int:
        if not (found := self._match(_CHARACTER)):
            unknown = "this escape is unknown (GBNF has \\n \\r \\t \\xHH \\uHHHH \\UHHHHHHHH; for \\d, write [0-9])"
            raise self._error(unknown if self._next else f"a closing {closing} is missing")
        if digits := found[1] or found[2] or found[3]:
            return min(int(digits, 16), 0x10FFFF)
        return ord(found[5] or _ESCAPES.get(found[4], found[4]))

    def _suffix(self, repetition: re.Match[str]) -> str:
        if not repetition[1]:
            return repetition[0]
        least, most = int(repetition[1]), repetition[3] if repetition[2] else repetition[1]
        if most and int(most) < least:
            raise self._error(f"{repetition[0]} has the larger number first")
        return f"{{{least},{int(most) if most else ''}}}"

    def _rule(self, name: str) -> _Rule:
        if name not in self._named:
            self._named[name] = self._new(None, []), self._at - len(name)
        return self._named[name][0]

    def _new(self, within: _Rule | None, pieces: list[str | _Rule]) -> _Rule:
        if len(self._rules) == self._most_rules:
            raise GbnfError(f"it has too many rules and groups: the limit is {self._most_rules:,}")
        self._rules.append(_Rule(len(self._rules), pieces, within and (within.owner or within)))
        return self._rules[-1]

    @property
    def _next(self) -> str:
        return self._text[self._at : self._at + 1]

    def _take(self, text: str) -> bool:
        if found := self._text.startswith(text, self._at):
            self._at += len(text)
        return found

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self._text, self._at):
            self._at = found.end()
        return found

    def _error(self, cause: str) -> GbnfError:
        line, rest = self._text.count("\n", 0, self._at) + 1, self._text[self._at : self._at + 20].splitlines()
        return GbnfError(f"on line {line}, {f'at `{rest[0]}`' if rest and rest[0] else 'at its end'}, {cause}")
