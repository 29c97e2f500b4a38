"""How models spell a tool call. One description serves the grammar that holds a call and the parser that reads it."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Notation:
    """How values are spelt. The defaults are JSON, as a template's `tojson` writes it."""

    comma: str = ", "
    key: tuple[str, str] | None = None  # the texts around a bare key. None: a string, a colon and a space
    quote: str | None = None  # a token on both sides of a string, which then has no escapes
    python_strings: bool = False  # either kind of quote, and line breaks as they are
    python_words: bool = False  # True, False and None as well


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """opening, head[0], the name, head[1], the arguments, tail, closing."""

    tokens: tuple[str, ...] = ()  # those in the texts below that are single tokens. The first begins a call
    prompt_tokens: tuple[str, ...] = ()  # those that only the template writes, around definitions and results
    opening: str = ""
    head: tuple[str, str]
    tail: str
    closing: str = ""
    gap: str | None = ""  # between one call's closing and the next one's opening. None: there is no second call
    list_comma: str | None = None  # in its place, where the calls share one opening and closing
    id_token: str | None = None  # comes after the name, with an id of nine letters and digits
    stop_token: str | None = None  # what the model writes to ask for the results

    notation: Notation = Notation()
    key: tuple[str, str] | None = None  # around an argument's name, if not as in the notation
    value_end: str | None = None  # follows each argument, whose strings then have no quotes. No comma comes between

    text_apart: bool = False  # the template would write a turn's text after the results of its calls
    in_text: bool = False  # some templates leave it to the turn's text to spell the calls


# For a model that has no format of its own.
PLAIN = CallFormat(head=('{"name": "', '", "arguments": {'), tail="}}", gap=None)
HERMES = replace(
    PLAIN,
    tokens=("<tool_call>", "</tool_call>"),
    prompt_tokens=("<tool_response>", "</tool_response>"),
    opening="<tool_call>\n",
    closing="\n</tool_call>",
    gap="\n",
)
QWEN_XML = replace(
    HERMES,
    head=("<function=", ">"),
    tail="\n</function>",
    notation=Notation(python_words=True),  # Qwen3.5's template prints Python's, and Qwen3.6's JSON's
    key=("\n<parameter=", ">\n"),
    value_end="\n</parameter>",
)
GEMMA4_CALLS = CallFormat(
    tokens=("<|tool_call>", "<tool_call|>", '<|"|>'),
    opening="<|tool_call>",
    head=("call:", "{"),
    tail="}",
    closing="<tool_call|>",
    stop_token="<|tool_response>",
    notation=Notation(comma=",", key=("", ":"), quote='<|"|>'),
    text_apart=True,
)
PYTHONIC = CallFormat(
    tokens=("<|tool_call_start|>", "<|tool_call_end|>"),
    prompt_tokens=("<|tool_list_start|>", "<|tool_list_end|>", "<|tool_response_start|>", "<|tool_response_end|>"),
    opening="<|tool_call_start|>[",
    head=("", "("),
    tail=")",
    closing="]<|tool_call_end|>",
    gap=None,
    list_comma=", ",
    notation=Notation(python_strings=True, python_words=True),
    key=("", "="),
    in_text=True,
)
MISTRAL_CALLS = CallFormat(tokens=("[TOOL_CALLS]", "[ARGS]"), opening="[TOOL_CALLS]", head=("", "[ARGS]{"), tail="}")
MISTRAL_CALLS_WITH_IDS = replace(MISTRAL_CALLS, tokens=(*MISTRAL_CALLS.tokens, "[CALL_ID]"), id_token="[CALL_ID]")
