"""Requests in the shapes that the apps of docs/clients.md send. Docling's are in test_text.py."""

import base64
import json

import pytest
import tiny
from server.harness import CHAT, encoded, load, serving, uncached

from visum import Message, ToolCall

PICTURE = tiny.picture(90, 70)
BASE64 = base64.b64encode(encoded(PICTURE)).decode()
URL = f"data:image/jpeg;base64,{BASE64}"  # these apps call every picture a JPEG
SCHEMA = {"type": "object", "properties": {"car": {"type": "boolean"}}, "required": ["car"]}
TOOLS = [{"type": "function", "function": {"name": "get_time", "parameters": {"type": "object", "properties": {}}}}]
TEXT = {"type": "text", "text": "Look."}
SHOWN = {"role": "user", "content": "Look.", "images": [BASE64]}


def part(**more):
    return {"type": "image_url", "image_url": {"url": URL, **more}}


def user(*content):
    return [{"role": "user", "content": list(content)}]


def text_of(response):
    assert response.status_code == 200, response.text
    lines = [line.removeprefix("data: ") for line in response.text.splitlines() if line and line != "data: [DONE]"]
    choices = [choice for line in map(json.loads, lines) for choice in line.get("choices", [line])]
    return "".join(c.get("response") or c.get("message", c.get("delta", {})).get("content") or "" for c in choices)


@pytest.fixture(scope="module")
def server():
    with serving(load(), defaults={"max_tokens": 8}) as client:
        yield client


APPS = {
    "Open WebUI, OpenAI": (
        CHAT,
        {"stream": True, "messages": user(TEXT, part()), "tools": TOOLS},
        ["Look.", PICTURE],
        {},
    ),
    "Open WebUI, Ollama": ("/api/chat", {"stream": True, "messages": [SHOWN], "tools": TOOLS}, [PICTURE, "Look."], {}),
    "Home Assistant, conversation": (
        "/api/chat",
        {
            "messages": [
                {"role": "system", "content": "Help."},
                {"role": "user", "content": "Time?"},
                {"role": "assistant", "tool_calls": [{"function": {"name": "get_time", "arguments": {}}}]},
                {"role": "tool", "content": '{"time":"9:00"}'},
            ],
            "tools": TOOLS,
            "stream": True,
            "keep_alive": "-1.0s",
            "options": {"num_ctx": 8192.0},
            "think": False,
        },
        [
            Message("system", "Help."),
            Message("user", "Time?"),
            Message("assistant", "", tool_calls=[ToolCall("get_time", {})]),
            Message("tool", '{"time":"9:00"}'),
        ],
        {},
    ),
    "Home Assistant, AI task": (
        "/api/chat",
        {"messages": [SHOWN], "tools": [], "stream": True, "keep_alive": "-1s", "format": SCHEMA},
        [PICTURE, "Look."],
        {"schema": SCHEMA},
    ),
    "Frigate, OpenAI": (
        CHAT,
        {
            "messages": user(TEXT, *[part(detail="low")] * 10),
            "response_format": {"type": "json_schema", "json_schema": {"name": "r", "strict": True, "schema": SCHEMA}},
        },
        ["Look.", *[PICTURE] * 10],
        {"schema": SCHEMA, "image_max_tokens": 16},
    ),
    "Frigate, Ollama": (
        "/api/generate",
        {
            "prompt": "Look.",
            "images": [BASE64] * 2,
            "stream": False,
            "options": {"temperature": 0.5, "repeat_penalty": 1.05, "presence_penalty": 0.3, "seed": 1},
        },
        [PICTURE, PICTURE, "Look."],
        {"temperature": 0.5, "repeat_penalty": 1.05, "presence_penalty": 0.3, "seed": 1},
    ),
    "paperless-gpt, OpenAI": (CHAT, {"messages": user(part(), TEXT), "temperature": 0}, [PICTURE, "Look."], {}),
    "paperless-gpt, Ollama": (
        "/api/chat",
        {"messages": [SHOWN], "format": "", "options": {"temperature": 0, "num_ctx": 8192}},
        [PICTURE, "Look."],
        {},
    ),
}


@pytest.mark.parametrize("app", APPS)
def test_an_apps_request_gets_the_models_answer(server, app):
    path, body, prompt, options = APPS[app]
    wanted = uncached().ask(prompt, max_tokens=8, **options).text.removeprefix(" ")
    assert text_of(server.post(path, json={"model": "smolvlm:latest"} | body)) == wanted != ""


def test_frigate_finds_the_context_in_the_model_list(server):
    listed = server.get("/v1/models").json()["data"]
    assert [(model["id"], model["max_model_len"]) for model in listed] == [("smolvlm", server.model.context)]
