"""What the server sends."""

from collections.abc import Sequence
from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict  # pydantic refuses typing's before Python 3.12

from visum.engine.results import Answer, Piece, Token

FinishReason = Literal["stop", "length"]
STREAMED: dict[int | str, dict[str, Any]] = {200: {"content": {"text/event-stream": {}}}}  # for OpenAPI


class Candidate(TypedDict):
    id: int
    token: str
    bytes: list[int]
    logprob: float


class TokenLogprob(Candidate):
    top_logprobs: list[Candidate]


class Logprobs(TypedDict):
    content: list[TokenLogprob]


class CalledFunction(TypedDict):
    name: str
    arguments: str  # JSON


class Call(TypedDict):
    id: str
    type: Literal["function"]
    function: CalledFunction


class AssistantMessage(TypedDict):
    role: Literal["assistant"]
    content: str | None
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[Call]]
    function_call: NotRequired[CalledFunction]


class Choice(TypedDict):
    index: int
    message: AssistantMessage
    logprobs: Logprobs | None
    finish_reason: FinishReason | Literal["tool_calls", "function_call"]
    confidence: NotRequired[dict[str, float]]  # with a schema: of each value, by its path


class PromptDetails(TypedDict):
    cached_tokens: int
    image_tokens: int


class CompletionDetails(TypedDict):
    accepted_prediction_tokens: int
    rejected_prediction_tokens: int


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails
    completion_tokens_details: CompletionDetails


class Timings(TypedDict):
    cache_n: int
    prompt_n: int
    prompt_ms: float
    prompt_per_second: float
    predicted_n: int
    predicted_ms: float
    predicted_per_second: float
    draft_n: int
    draft_n_accepted: int


class Completion(TypedDict):
    id: str
    object: Literal["chat.completion"]
    created: int
    model: str
    system_fingerprint: str
    choices: list[Choice]
    usage: Usage
    timings: Timings


class InputTokens(TypedDict):
    object: Literal["response.input_tokens"]
    input_tokens: int


class Box(TypedDict):
    label: str
    box: tuple[float, float, float, float]


class Point(TypedDict):
    label: str
    point: tuple[float, float]


class Located(TypedDict):
    objects: list[Box | Point]
    width: int
    height: int
    skipped: list[str]
    finish_reason: FinishReason
    usage: Usage
    timings: Timings


class Problem(TypedDict):
    message: str
    type: str
    param: str | None
    code: int
    n_prompt_tokens: NotRequired[int]
    n_ctx: NotRequired[int]


class ErrorReply(TypedDict):
    error: Problem


class AnthropicProblem(TypedDict):
    type: str
    message: str
    details: NotRequired[dict[str, str]]


class AnthropicError(TypedDict):
    type: Literal["error"]
    error: AnthropicProblem


class OllamaError(TypedDict):
    error: str


def errors_of(shape: type) -> dict[int | str, dict[str, Any]]:
    """For OpenAPI."""
    return {"4XX": {"model": shape}, "5XX": {"model": shape}}


def finish_reason(answer: Answer) -> FinishReason:
    """OpenAI's clients know no "loop". Like a limit, it cuts an answer short."""
    return "stop" if answer.finish_reason == "stop" else "length"


def token_logprob(piece: Piece) -> TokenLogprob:
    return {**_candidate(piece.token), "top_logprobs": list(map(_candidate, piece.alternatives))}


def _candidate(token: Token) -> Candidate:
    text = token.bytes.decode(errors="replace")
    return {"id": token.id, "token": text, "bytes": list(token.bytes), "logprob": token.logprob}


def usage(answers: Sequence[Answer], prompts: int = 1) -> Usage:
    """The answers come in groups of one size, each of which shares a prompt."""
    size = len(answers) // prompts
    groups = [answers[start : start + size] for start in range(0, len(answers), size)]
    read, written = sum(len(group[0].prompt_ids) for group in groups), sum(len(a.output_ids) for a in answers)
    cached = sum(min(answer.cached_tokens for answer in group) for group in groups)
    image_tokens = sum(group[0].image_tokens for group in groups)
    drafted = sum(answer.draft_tokens.get("text", 0) for answer in answers)
    accepted = sum(answer.accepted_tokens.get("text", 0) for answer in answers)
    return {
        "prompt_tokens": read,
        "completion_tokens": written,
        "total_tokens": read + written,
        "prompt_tokens_details": {"cached_tokens": cached, "image_tokens": image_tokens},
        "completion_tokens_details": {
            "accepted_prediction_tokens": accepted,
            "rejected_prediction_tokens": drafted - accepted,
        },
    }


def timings(answer: Answer) -> Timings:
    read, written = len(answer.prompt_ids) - answer.cached_tokens, len(answer.output_ids)
    reading = sum(answer.timings[f"{stage}_ms"] for stage in ("preprocess", "encode", "prefill"))
    writing = answer.timings["decode_ms"]  # from the first token to the last
    return {
        "cache_n": answer.cached_tokens,
        "prompt_n": read,
        "prompt_ms": round(reading, 3),
        "prompt_per_second": round(1000 * read / reading, 2) if reading else 0,
        "predicted_n": written,
        "predicted_ms": writing,
        "predicted_per_second": round(1000 * (written - 1) / writing, 2) if writing else 0,
        "draft_n": sum(answer.draft_tokens.values()),
        "draft_n_accepted": sum(answer.accepted_tokens.values()),
    }
