"""The official clients, LangChain and instructor. OpenAI's and Anthropic's check every reply against their types."""

# ruff: noqa: RUF012
import base64
import json
from dataclasses import dataclass, field
from typing import Literal

import pytest
import tiny
from api.thinkers import script, thinker
from calls import callers
from server.harness import data_url, encoded, image, load, serving, uncached

from visum import Message, ToolCall

openai, anthropic, ollama = map(pytest.importorskip, ("openai", "anthropic", "ollama"))
pydantic = pytest.importorskip("pydantic")

PICTURE = tiny.picture(90, 70)
PNG = encoded(PICTURE)
BASE64 = base64.b64encode(PNG).decode()
# In the order in which Ollama's client writes the keys, since the prompt shows them.
SCHEMA = {"type": "object", "required": ["city"], "properties": {"city": {"enum": ["Oslo", "Köln"]}}}
FUNCTION = {"name": "weather", "description": "The sky now.", "parameters": SCHEMA}
CALLS = [("weather", {"city": "Oslo"}), ("weather", {"city": "Köln"})]
CALLS_TEXT = "\n".join(
    f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"
    for name, arguments in CALLS
)
ERRORS = openai.APIError, anthropic.APIError, ollama.ResponseError


class Place(pydantic.BaseModel):
    city: Literal["Oslo", "Köln"]


@dataclass
class Got:
    text: str
    reasoning: str
    calls: list
    prompt_tokens: int
    output_tokens: int
    ending: str = field(compare=False)
    history: list = field(compare=False)  # the conversation, with the reply as the client would send it back


class Chat:
    endings = {"stop": "stop", "length": "length", "calls": "tool_calls"}
    question = {"role": "user", "content": [image(data_url(PNG)), {"type": "text", "text": "What?"}]}

    def __init__(self, url, key="key"):
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, _strict_response_validation=True)

    def ask(self, stream, history=(), limit=6, tools=False, **fields):
        messages = list(history or [{"role": "system", "content": "Be brief."}, self.question])
        fields |= {"model": "any", "messages": messages, "max_tokens": limit}
        if tools:
            fields["tools"] = [{"type": "function", "function": FUNCTION}]
        if stream:
            with self.client.chat.completions.stream(**fields, stream_options={"include_usage": True}) as events:
                reply = events.until_done().current_completion_snapshot
        else:
            reply = self.client.chat.completions.create(**fields)
        message, usage = reply.choices[0].message, reply.usage
        calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]
        reasoning, ending = getattr(message, "reasoning_content", ""), reply.choices[0].finish_reason
        counts = usage.prompt_tokens, usage.completion_tokens
        return Got(message.content or "", reasoning, calls, *counts, ending, [*messages, message])

    def results(self, history):
        first, second = history[-1].tool_calls
        return [
            {"role": "tool", "tool_call_id": first.id, "content": "Rain"},
            {"role": "tool", "tool_call_id": second.id, "content": [image(data_url(PNG))]},
        ]


class Responses(Chat):
    endings = {"stop": "completed", "length": "incomplete", "calls": "completed"}
    picture = {"type": "input_image", "image_url": data_url(PNG), "detail": "auto"}
    question = {"role": "user", "content": [picture, {"type": "input_text", "text": "What?"}]}

    def ask(self, stream, history=(), limit=6, tools=False, **fields):
        items = list(history or [self.question])
        fields |= {"model": "any", "instructions": "Be brief.", "input": items, "max_output_tokens": limit}
        if tools:
            fields["tools"] = [{"type": "function", **FUNCTION}]
        if stream:
            with self.client.responses.stream(**fields) as opened:
                events = list(opened)
            reply = events[-1].response
            assert [event.sequence_number for event in events] == list(range(len(events)))
            assert [event.item.id for event in events if event.type == "response.output_item.done"] == [
                item.id for item in reply.output
            ]
            deltas = (event.delta for event in events if event.type == "response.output_text.delta")
            assert "".join(deltas) == reply.output_text
        else:
            reply = self.client.responses.create(**fields)
        reasoning = "".join(item.content[0].text for item in reply.output if item.type == "reasoning")
        calls = [(item.name, json.loads(item.arguments)) for item in reply.output if item.type == "function_call"]
        counts = reply.usage.input_tokens, reply.usage.output_tokens
        return Got(reply.output_text, reasoning, calls, *counts, reply.status, items + reply.output)

    def results(self, history):
        first, second = history[-2:]
        return [
            {"type": "function_call_output", "call_id": first.call_id, "output": "Rain"},
            {"type": "function_call_output", "call_id": second.call_id, "output": [self.picture]},
        ]


class Anthropic:
    endings = {"stop": "end_turn", "length": "max_tokens", "calls": "tool_use"}
    picture = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": BASE64}}
    question = {"role": "user", "content": [picture, {"type": "text", "text": "What?"}]}

    def __init__(self, url, key="key"):
        self.client = anthropic.Anthropic(base_url=url, api_key=key, max_retries=0, _strict_response_validation=True)

    def ask(self, stream, history=(), limit=6, tools=False, **fields):
        messages = list(history or [self.question])
        system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
        fields |= {"model": "any", "system": system, "messages": messages, "max_tokens": limit}
        if tools:
            fields["tools"] = [{"name": "weather", "description": FUNCTION["description"], "input_schema": SCHEMA}]
        if stream:
            with self.client.messages.stream(**fields, metadata={"user_id": "ann"}) as events:
                reply = events.get_final_message()
        else:
            reply = self.client.messages.create(**fields)
        text, reasoning = ("".join(getattr(b, k) for b in reply.content if b.type == k) for k in ("text", "thinking"))
        calls = [(block.name, block.input) for block in reply.content if block.type == "tool_use"]
        counts = reply.usage.input_tokens + reply.usage.cache_read_input_tokens, reply.usage.output_tokens
        history = [*messages, {"role": "assistant", "content": reply.content}]
        return Got(text, reasoning, calls, *counts, reply.stop_reason, history)

    def results(self, history):
        first, second = history[-1]["content"][-2:]
        content = [
            {"type": "tool_result", "tool_use_id": first.id, "content": "Rain"},
            {"type": "tool_result", "tool_use_id": second.id, "content": [self.picture]},
        ]
        return [{"role": "user", "content": content}]


class Ollama:
    endings = {"stop": "stop", "length": "length", "calls": "stop"}
    question = {"role": "user", "content": "What?", "images": [PNG]}

    def __init__(self, url, key="key"):
        self.client = ollama.Client(url, headers={"Authorization": f"Bearer {key}"})

    def ask(self, stream, history=(), limit=6, tools=False, **fields):
        messages = list(history or [{"role": "system", "content": "Be brief."}, self.question])
        options = {"num_predict": limit, "num_ctx": 8192}
        if tools:
            fields["tools"] = [{"type": "function", "function": FUNCTION}]
        reply = self.client.chat("any", messages, stream=stream, options=options, **fields)
        *_, last = chunks = list(reply) if stream else [reply]
        text, reasoning = ("".join(chunk.message.get(key) or "" for chunk in chunks) for key in ("content", "thinking"))
        calls = [call for chunk in chunks for call in chunk.message.tool_calls or ()]
        assert [chunk.done for chunk in chunks].index(True) == len(chunks) - 1
        history = [*messages, {"role": "assistant", "content": text, "thinking": reasoning, "tool_calls": calls}]
        named = [(call.function.name, call.function.arguments) for call in calls]
        return Got(text, reasoning, named, last.prompt_eval_count, last.eval_count, last.done_reason, history)

    def results(self, history):
        return [{"role": "tool", "content": "Rain", "tool_name": "weather"}, {"role": "tool", "images": [PNG]}]


PROTOCOLS = [Chat, Responses, Anthropic, Ollama]
every_protocol = pytest.mark.parametrize("protocol", PROTOCOLS)
both_ways = pytest.mark.parametrize("stream", [False, True])
ASKED = [Message("system", "Be brief."), Message("user", [PICTURE, "What?"])]


def as_got(answer):
    calls = [(call.name, call.arguments) for call in answer.tool_calls]
    counts = len(answer.prompt_ids), len(answer.output_ids)
    return Got(answer.text.removeprefix(" "), answer.reasoning, calls, *counts, "", [])


@pytest.fixture(autouse=True)
def no_trials(monkeypatch):
    """Each new schema would start a Python."""
    for trial in ("try_constraint", "try_tools"):
        monkeypatch.setattr(f"visum.server.answering.{trial}", lambda *_: None)


def connected(model):
    with serving(model, api_keys=("key",)) as server:
        server.to = {protocol: protocol(server.url) for protocol in PROTOCOLS}
        yield server
        for speaker in server.to.values():
            speaker.client.close()


@pytest.fixture(scope="module")
def plain():
    """Its model has no format for tools, and does not think."""
    yield from connected(load())


@pytest.fixture(scope="module")
def caller():
    yield from connected(callers.caller("hermes"))


@pytest.fixture(scope="module")
def thinking_server():
    with pytest.MonkeyPatch.context() as monkeypatch:
        model = thinker(monkeypatch)
    yield from connected(model)


@every_protocol
@both_ways
def test_the_same_question_gets_the_same_answer(plain, protocol, stream):
    wanted = as_got(uncached().ask(ASKED, max_tokens=6))
    got = plain.to[protocol].ask(stream)
    assert got == wanted == plain.to[protocol].ask(stream, tools=True)
    assert got.text and got.ending == protocol.endings["length"]


@every_protocol
@both_ways
def test_parallel_calls_and_their_results(caller, protocol, stream, monkeypatch):
    speaker, tools = caller.to[protocol], [FUNCTION]
    with monkeypatch.context() as scripting:
        script(scripting, caller.model, f"Looking.\n{CALLS_TEXT}")
        got = speaker.ask(stream, limit=200, tools=True)
        assert got == as_got(caller.model.ask(ASKED, tools=tools, max_tokens=200))
    assert (got.text, got.calls, got.ending) == ("Looking.", CALLS, protocol.endings["calls"])

    calls = [ToolCall(*call) for call in CALLS]
    turns = [Message("assistant", "Looking.", tool_calls=calls), Message("tool", "Rain"), Message("tool", [PICTURE])]
    wanted = as_got(caller.model.ask(ASKED + turns, tools=tools, max_tokens=6))
    assert speaker.ask(stream, got.history + speaker.results(got.history), tools=True) == wanted


@pytest.mark.parametrize(
    ("protocol", "choice"),
    [
        (Chat, "required"),
        (Chat, {"type": "function", "function": {"name": "weather"}}),
        (Chat, {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [{"function": FUNCTION}]}}),
        (Responses, {"type": "function", "name": "weather"}),
        (Anthropic, {"type": "any", "disable_parallel_tool_use": True}),
        (Anthropic, {"type": "tool", "name": "weather"}),
    ],
)
def test_a_model_with_no_format_can_be_made_to_call(plain, protocol, choice):
    named = {"type": "function", "function": {"name": "weather"}}
    wanted = as_got(uncached().ask(ASKED, tools=[FUNCTION], tool_choice=named, max_tokens=200))
    got = plain.to[protocol].ask(True, limit=200, tools=True, tool_choice=choice)
    assert got.calls[0] in CALLS and got.calls[0] == wanted.calls[0]
    assert (got.text, got.ending) == ("", protocol.endings["calls"])


def test_the_older_functions(caller, monkeypatch):
    script(monkeypatch, caller.model, CALLS_TEXT)
    create, asked = caller.to[Chat].client.chat.completions.create, [{"role": "user", "content": "Sky?"}]
    choice = create(model="a", messages=asked, functions=[FUNCTION], max_tokens=200).choices[0]
    assert (choice.message.function_call.arguments, choice.finish_reason) == ('{"city": "Oslo"}', "function_call")
    asked += [choice.message, {"role": "function", "name": "weather", "content": "Rain"}]
    turns = [
        Message("user", "Sky?"),
        Message("assistant", "", tool_calls=[ToolCall(*CALLS[0])]),
        Message("tool", "Rain"),
    ]
    usage = create(model="a", messages=asked, functions=[FUNCTION], max_tokens=1).usage
    assert usage.prompt_tokens == len(caller.model.ask(turns, tools=[FUNCTION], max_tokens=0).prompt_ids)


THINKING = {
    Chat: ({"reasoning_effort": "high"}, {"reasoning_effort": "none"}),
    Responses: ({"reasoning": {"effort": "high", "summary": "auto"}}, {"reasoning": {"effort": "none"}}),
    Anthropic: (
        {"thinking": {"type": "enabled", "budget_tokens": 1024}, "output_config": {"effort": "high"}},
        {"thinking": {"type": "disabled"}},
    ),
    Ollama: ({"think": "high"}, {"think": False}),
}


@every_protocol
@both_ways
def test_reasoning_comes_apart_and_goes_back(thinking_server, protocol, stream, monkeypatch):
    model, speaker, (on, off) = thinker(monkeypatch), thinking_server.to[protocol], THINKING[protocol]
    assert speaker.ask(stream, **off) == as_got(model.ask(ASKED, think=False, max_tokens=6))
    script(monkeypatch, model, "Hm é\n</think>\n\nOk")
    got = speaker.ask(stream, limit=99, **on)
    assert got == as_got(model.ask(ASKED, think=True, template_arguments={"reasoning_effort": "high"}))
    assert (got.reasoning, got.text, got.ending) == ("Hm é", "Ok", protocol.endings["stop"])

    monkeypatch.setitem(thinking_server.server.service.settings.defaults, "template_arguments", {"keep": True})
    turns = [*ASKED, Message("assistant", "Ok", "Hm é"), Message("user", "Why?")]
    wanted = as_got(model.ask(turns, template_arguments={"keep": True}))
    assert speaker.ask(stream, [*got.history, {"role": "user", "content": "Why?"}], limit=99) == wanted


@every_protocol
def test_asking_a_model_that_does_not_think_to_think_changes_nothing(plain, caller, protocol):
    for speaker in (plain.to[protocol], caller.to[protocol]):
        assert speaker.ask(False, **THINKING[protocol][0]) == speaker.ask(False)


@every_protocol
@both_ways
def test_errors_are_raised_with_their_message(plain, protocol, stream, monkeypatch):
    stranger = protocol(plain.url, "wrong")
    with stranger.client, pytest.raises(ERRORS, match="API key") as caught:
        stranger.ask(stream)
    assert caught.value.status_code == 401
    with pytest.raises(ERRORS, match="context") as caught:
        plain.to[protocol].ask(stream, [{"role": "user", "content": "word " * 9000}])
    assert caught.value.status_code == 400
    monkeypatch.setattr(plain.model._decoder, "step", lambda feeds: (1 / 0 for _ in feeds))
    with pytest.raises(ERRORS, match="the server failed"):
        plain.to[protocol].ask(stream)


def test_each_clients_structured_output(plain):
    asked = [{"role": "user", "content": "Where?"}]
    responses, messages = plain.to[Responses].client.responses, plain.to[Anthropic].client.messages
    wanted = plain.to[Chat].client.chat.completions.parse(model="a", messages=asked, response_format=Place)
    with responses.stream(model="a", input=asked, text_format=Place) as events:
        streamed = events.get_final_response().output_parsed
    generated = plain.to[Ollama].client.generate("a", "Where?", format=Place.model_json_schema()).response
    assert [
        responses.parse(model="a", input="Where?", text_format=Place).output_parsed,
        streamed,
        messages.parse(model="a", messages=asked, max_tokens=99, output_format=Place).parsed_output,
        Place.model_validate_json(generated),
    ] == [wanted.choices[0].message.parsed] * 4


def test_anthropics_prefill_stop_sequences_counting_and_models(plain):
    client, asked = plain.to[Anthropic].client, [Anthropic.question, {"role": "assistant", "content": "It is"}]
    answer = uncached().ask([ASKED[1], Message("assistant", "It is")], max_tokens=6)
    stop = answer.text[-2:]
    reply = client.messages.create(model="a", messages=asked, max_tokens=6, stop_sequences=["§", stop])
    assert reply.content[0].text == answer.text[: answer.text.index(stop)]
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", stop)
    assert client.messages.count_tokens(model="a", messages=asked).input_tokens == len(answer.prompt_ids)
    assert [(model.id, model.max_input_tokens) for model in client.models.list()] == [("smolvlm", plain.model.context)]


@both_ways
def test_anthropics_tool_runner_keeps_its_history(plain, stream):
    """It sends only each turn's new messages, until it is told that the server has not kept the others."""

    @anthropic.beta_tool(input_schema=SCHEMA)
    def weather(city):
        """The sky now."""
        return "Rain"

    def run(**fields):
        fields |= {"tools": [weather], "tool_choice": {"type": "any"}, "max_iterations": 3, "stream": stream}
        runner = messages.tool_runner(model="a", max_tokens=200, messages=[Anthropic.question], **fields)
        replies = [reply.get_final_message() if stream else reply for reply in runner]
        return [(r.content[0].input, r.usage.input_tokens + r.usage.cache_read_input_tokens) for r in replies]

    messages = plain.to[Anthropic].client.beta.messages
    first, second, third = run(thread=False)
    assert run() == [first, second, third] and first[1] < second[1] < third[1]


@both_ways
def test_openais_tool_runner(caller, stream, monkeypatch):
    runners, calls = pytest.importorskip("openai.lib.responses_tool_runner"), []

    def weather(arguments):
        calls.append(("weather", arguments))
        script(monkeypatch, caller.model, "It rains.")
        return "Rain"

    script(monkeypatch, caller.model, f"Looking.\n{CALLS_TEXT}")
    runner = runners.ResponsesToolRunner(
        functions=[runners.RegisteredFunction({"type": "function", **FUNCTION}, weather)]
    )
    reply = runner.run(caller.to[Responses].client, {"model": "a", "input": [Responses.question]}, stream=stream)
    assert (calls, reply.output_text) == (CALLS, "It rains.")


def test_a_history_that_the_server_would_have_to_keep_is_refused(plain):
    asked = {"model": "a", "max_tokens": 1, "messages": [{"role": "user", "content": "And then?"}]}
    messages, thread = plain.to[Anthropic].client.beta.messages, {"type": "continue", "previous_message_id": "msg_1"}
    with pytest.raises(anthropic.NotFoundError, match="Send the whole conversation"):
        messages.create(**asked, thread=thread)
    with pytest.raises(anthropic.BadRequestError, match="compaction"):
        messages.create(**asked, compaction={"type": "summarize"})
    for stored in ({"thread": thread}, {"previous_response_id": "resp_1"}, {"conversation": "conv_1"}):
        with pytest.raises(openai.BadRequestError, match="the whole conversation"):
            plain.to[Chat].client.chat.completions.create(**asked, extra_body=stored)


def test_responses_counts_gives_logprobs_and_stores_nothing(plain):
    responses, answer = plain.to[Responses].client.responses, uncached().ask("Hi", max_tokens=2)
    assert responses.input_tokens.count(model="a", input="Hi").input_tokens == len(answer.prompt_ids)
    reply = responses.create(model="a", input="Hi", max_output_tokens=2, include=["message.output_text.logprobs"])
    assert [token.logprob for token in reply.output[0].content[0].logprobs] == answer.logprobs
    with pytest.raises(openai.BadRequestError, match="Send the whole conversation"):
        responses.create(model="a", input="More", previous_response_id=reply.id)
    with pytest.raises(openai.NotFoundError, match="stores no responses"):
        responses.retrieve(reply.id)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_completions_are_raw(plain):
    prompts = ["<|im_start|>User: Hi<end_of_utterance>\nAssistant:", "Once"]
    answers = [uncached().ask(prompt, raw=True, max_tokens=4) for prompt in prompts]
    create = plain.to[Chat].client.completions.create
    reply = create(model="a", prompt=prompts, max_tokens=4, n=2, logprobs=2)
    assert [(c.text, c.logprobs.token_logprobs) for c in reply.choices] == [
        (answer.text, answer.logprobs) for answer in answers for _ in range(2)
    ]
    assert reply.usage.prompt_tokens == sum(len(answer.prompt_ids) for answer in answers)
    # The client's type allows no chunk without a finish_reason, though OpenAI sends them too.
    with openai.OpenAI(base_url=f"{plain.url}/v1", api_key="key") as lenient:
        chunks = lenient.completions.create(model="a", prompt="Once", max_tokens=4, echo=True, stream=True)
        assert "".join(chunk.choices[0].text for chunk in chunks) == "Once" + answers[1].text


def test_ollamas_generate_and_model_routes(plain, caller):
    client, answer = plain.to[Ollama].client, uncached().ask(ASKED, max_tokens=6)
    asked = {"system": "Be brief.", "images": [PNG], "options": {"num_predict": 6}, "logprobs": True}
    for chunks in ([client.generate("a", "What?", **asked)], list(client.generate("a", "What?", stream=True, **asked))):
        assert "".join(chunk.response for chunk in chunks) == answer.text.removeprefix(" ")
        assert [token.logprob for chunk in chunks for token in chunk.logprobs or ()] == answer.logprobs
    assert [model.model for model in client.list().models] == ["smolvlm:latest"]
    assert [model.context_length for model in client.ps().models] == [plain.model.context]
    shown = client.show("smolvlm:latest")
    assert shown.modelinfo[f"{shown.modelinfo['general.architecture']}.context_length"] == plain.model.context
    assert shown.capabilities == ["completion", "vision"]
    assert "tools" in caller.to[Ollama].client.show("qwen3-vl").capabilities
    for refused in (lambda: client.pull("llava"), lambda: client.delete("smolvlm")):
        with pytest.raises(ollama.ResponseError, match="cannot change this server's models"):
            refused()


def test_a_python_function_as_ollamas_tool(caller, monkeypatch):
    def weather(city: int | str):
        """The sky now."""

    script(monkeypatch, caller.model, CALLS_TEXT)
    reply = caller.to[Ollama].client.chat("a", [{"role": "user", "content": "Sky?"}], tools=[weather])
    assert [(call.function.name, call.function.arguments) for call in reply.message.tool_calls] == CALLS


@pytest.mark.parametrize("route", ["chat", "responses", "ollama"])
def test_langchains_bind_tools(caller, route, monkeypatch):
    if route == "ollama":
        headers = {"Authorization": "Bearer key"}
        model = pytest.importorskip("langchain_ollama").ChatOllama(
            model="a", base_url=caller.url, client_kwargs={"headers": headers}
        )
    else:
        model = pytest.importorskip("langchain_openai").ChatOpenAI(
            model="a", base_url=f"{caller.url}/v1", api_key="key", use_responses_api=route == "responses"
        )
    bound, asked = model.bind_tools([FUNCTION]), [Chat.question]
    with monkeypatch.context() as scripting:
        script(scripting, caller.model, CALLS_TEXT)
        whole, (first, *rest) = bound.invoke(asked), bound.stream(asked)
    for message in (whole, sum(rest, first)):
        assert [(call["name"], call["args"]) for call in message.tool_calls] == CALLS
    script(monkeypatch, caller.model, "It rains.")
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "Rain"} for call in whole.tool_calls]
    assert bound.invoke([*asked, whole, *results]).text == "It rains."


def test_instructors_default_mode(plain, caller):
    instructor = pytest.importorskip("instructor")
    for server in (plain, caller):
        client = instructor.from_openai(server.to[Chat].client)
        place, reply = client.create_with_completion(
            model="a", messages=[Chat.question], response_model=Place, max_tokens=200, max_retries=0
        )
        assert json.loads(reply.choices[0].message.tool_calls[0].function.arguments) == {"city": place.city}
