"""One question in each of the server's protocols, and the text of its reply."""

import base64
import json
from collections.abc import Callable
from dataclasses import dataclass

import httpx
from costly_requests import Json

_TOKENS = 12


@dataclass(frozen=True)
class Protocol:
    path: str
    body: Callable[[str, str], Json]  # of a text and a PNG in base64
    text: Callable[[Json], str]  # of a whole reply
    piece: Callable[[Json], str]  # of an event
    raw: bool = False  # it has no chat template and no picture, and so another answer

    def ask(self, client: httpx.Client, model: str, text: str, picture: bytes, stream: bool) -> tuple[int, str | None]:
        """The status, and the answer unless there was an error."""
        request = self.body(text, base64.b64encode(picture).decode()) | {"model": model, "stream": stream}
        response = client.post(self.path, json=request)
        if response.status_code != 200 or not stream:
            return response.status_code, self.text(response.json()) if response.is_success else None
        lines = (line.removeprefix("data: ") for line in response.text.split("\n"))
        events = [json.loads(line) for line in lines if line.startswith("{")]
        failed = any(event.get("error") or event.get("type") in ("error", "response.failed") for event in events)
        return 200, None if failed else "".join(map(self.piece, events))


def _user(*content: Json) -> list[Json]:
    return [{"role": "user", "content": list(content)}]


def _url(picture: str) -> str:
    return f"data:image/png;base64,{picture}"


PROTOCOLS = {
    "Chat Completions": Protocol(
        "/v1/chat/completions",
        lambda text, picture: {
            "messages": _user({"type": "image_url", "image_url": _url(picture)}, {"type": "text", "text": text}),
            "max_tokens": _TOKENS,
        },
        lambda reply: reply["choices"][0]["message"]["content"],
        lambda event: event["choices"][0]["delta"].get("content") or "",
    ),
    "Responses": Protocol(
        "/v1/responses",
        lambda text, picture: {
            "input": _user({"type": "input_image", "image_url": _url(picture)}, {"type": "input_text", "text": text}),
            "max_output_tokens": _TOKENS,
        },
        lambda reply: "".join(
            p["text"] for item in reply["output"] if item["type"] == "message" for p in item["content"]
        ),
        lambda event: event["delta"] if event["type"] == "response.output_text.delta" else "",
    ),
    "Completions": Protocol(
        "/v1/completions",
        lambda text, picture: {"prompt": f"{text} {picture[200:210]}", "max_tokens": _TOKENS},
        lambda reply: reply["choices"][0]["text"],
        lambda event: event["choices"][0]["text"],
        raw=True,
    ),
    "Messages": Protocol(
        "/v1/messages",
        lambda text, picture: {
            "messages": _user(
                {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": picture}},
                {"type": "text", "text": text},
            ),
            "max_tokens": _TOKENS,
        },
        lambda reply: "".join(block.get("text", "") for block in reply["content"]),
        lambda event: event.get("delta", {}).get("text", ""),
    ),
    "Ollama's chat": Protocol(
        "/api/chat",
        lambda text, picture: {
            "messages": [{"role": "user", "content": text, "images": [picture]}],
            "options": {"num_predict": _TOKENS},
        },
        lambda reply: reply["message"]["content"],
        lambda event: event["message"]["content"],
    ),
    "Ollama's generate": Protocol(
        "/api/generate",
        lambda text, picture: {"prompt": text, "images": [picture], "options": {"num_predict": _TOKENS}},
        lambda reply: reply["response"],
        lambda event: event["response"],
    ),
}
