"""Asking from an event loop."""

import asyncio
import threading

import pytest
import tiny

import visum
from visum.api.runner import READERS
from visum.engine import prompt

PICTURE = tiny.picture(60, 40)
ENDLESS = {"max_tokens": 10**6, "ignore_eos": True}
SHORT = {"max_tokens": 6, "ignore_eos": True}
SLOTS = 4


@pytest.fixture(scope="module")
def model():
    return visum.load(tiny.checkpoint("lfm2-vl"), threads=1, parallel=SLOTS, cache_mb=0)


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, 120))  # after which something has hung


async def until_idle(model):
    while model._engine.scheduler.active or model._engine.scheduler.waiting:
        await asyncio.sleep(0.001)


def test_pieces_and_answers_are_those_of_the_blocking_calls(model):
    stages = []

    async def main():
        async with model.stream_async("Read it.", [PICTURE], system="Be brief.", **SHORT) as stream:
            pieces = [piece async for piece in stream]
            return pieces, await stream.result()

    expected = model.stream("Read it.", [PICTURE], system="Be brief.", **SHORT)
    pieces, answer = run(main())
    assert (pieces, answer.logprobs) == (list(expected), expected.result().logprobs)
    run(model.ask_async("Hi", [PICTURE], progress=lambda *_: stages.append(threading.current_thread()), **SHORT))
    assert set(stages) == {threading.current_thread()}


def test_a_conversation(model):
    chat, expected = model.chat(), model.chat()
    for turn in ([PICTURE, "Read it."], "Again."):
        assert run(chat.ask_async(turn, **SHORT)).logprobs == expected.ask(turn, **SHORT).logprobs
    assert len(chat.messages) == 4


def test_a_crowd_shares_steps_with_few_threads_and_few_pictures_in_memory(model, monkeypatch):
    prompts = [[tiny.picture(40, 40, number % 3), "Read it."] for number in range(60)]
    options = {"max_tokens": 24, "ignore_eos": True, "speculate": False}
    expected = [model.ask(each, **options).logprobs for each in prompts[:3]]
    scheduler, step, seen = model._engine.scheduler, model._decoder.step, []

    def watched(spans):
        seen.append((len(spans), len(scheduler.active) + len(scheduler.waiting), threading.active_count()))
        return step(spans)

    async def main():
        return await asyncio.gather(*(model.ask_async(each, **options) for each in prompts))

    monkeypatch.setattr(model._decoder, "step", watched)
    threads = threading.active_count()
    assert [answer.logprobs for answer in run(main())] == expected * 20
    sharers, prepared, most_threads = map(max, zip(*seen, strict=True))
    assert sharers > 1
    assert prepared <= 2 * SLOTS + READERS
    assert most_threads <= threads + 2 * READERS


def test_the_loop_turns_while_a_picture_is_read_and_cancelling_then_leaves_nothing(model, monkeypatch):
    reading, may_finish, read = threading.Event(), threading.Event(), prompt.read_image

    def slowly(*arguments):
        reading.set()
        assert may_finish.wait(120)
        return read(*arguments)

    async def main():
        task = asyncio.create_task(model.ask_async("Read it.", [PICTURE], **ENDLESS))
        while not reading.is_set():
            await asyncio.sleep(0.001)
        task.cancel()
        await asyncio.wait([task])
        may_finish.set()
        return task

    monkeypatch.setattr(prompt, "read_image", slowly)
    assert run(main()).cancelled()
    run(until_idle(model))


def test_a_timeout_frees_the_slots_and_the_queue(model):
    async def main():
        with pytest.raises(TimeoutError) as kept:
            await asyncio.wait_for(asyncio.gather(*(model.ask_async("Talk.", **ENDLESS) for _ in range(20))), 0.05)
        await until_idle(model)
        return kept, await model.ask_async("Hi", **SHORT)

    assert run(main())[1].logprobs == model.ask("Hi", **SHORT).logprobs


def test_streams_that_are_left_half_read_keep_nobody_out(model):
    async def main():
        streams = [model.stream_async("Talk.", **SHORT) for _ in range(4 * SLOTS)]
        return [await anext(stream) for stream in streams]

    assert run(main()) == [next(model.stream("Talk.", **SHORT))] * 4 * SLOTS


def test_errors_reach_their_own_callers(model):
    async def main():
        stopped = model.stream_async("Hi")
        await stopped.aclose()
        calls = model.ask_async("Hi", ["missing.png"]), model.ask_async("Hi", top_p=2), stopped.result()
        return await asyncio.gather(*calls, model.ask_async("Hi", **SHORT), return_exceptions=True)

    assert list(map(type, run(main()))) == [visum.ImageError, visum.RequestError, visum.RequestError, visum.Answer]


def test_closing_the_model_ends_running_and_queued_answers():
    async def main():
        with visum.load(tiny.checkpoint("lfm2-vl"), threads=1, parallel=1) as model:
            begun = model.stream_async("Talk.", **ENDLESS)
            await anext(begun)
            calls = [begun.result(), *(model.ask_async("Talk.", **ENDLESS) for _ in range(8))]
            gathered = asyncio.gather(*calls, return_exceptions=True)
            await asyncio.sleep(0.01)
        return await gathered

    assert {(type(fault), "has been closed" in str(fault)) for fault in run(main())} == {(visum.ModelError, True)}
