"""Whatever befalls one caller, its process or its sequence leaves the other answers as they were."""

import gc
import multiprocessing
import os
import random
import signal
import sys
import threading
import time
import weakref

import numpy as np
import pytest
import tiny
from tiny.variants import copy, edit_tensors, load

import visum

PICTURE = tiny.picture(60, 40)
OPTIONS = {"max_tokens": 20, "ignore_eos": True}
DEADLINE = 120  # seconds, after which something has hung

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs fork and pthread_kill")


def answer(model, prompt=(PICTURE, "Read it.")):
    got = model.ask(prompt, cache_prompt=False, **OPTIONS)
    return got.output_ids, got.logprobs


class Bystander(threading.Thread):
    """Asks one question again and again, from when it is entered until it is left."""

    def __init__(self, model):
        super().__init__(daemon=True)
        self.model, self.answers, self.leaving = model, [], False

    def run(self):
        while not self.leaving:
            try:
                self.answers.append(answer(self.model))
            except BaseException as fault:
                self.answers.append(fault)

    def __enter__(self):
        self.start()
        return self.answers

    def __exit__(self, *_):
        self.leaving = True
        self.join(DEADLINE)
        assert not self.is_alive()


@posix_only
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # an interrupt can land in a finaliser
def test_real_interrupts_end_only_the_main_threads_answer():
    model, delays, main = load(tiny.checkpoint("smolvlm")), random.Random(0), threading.get_ident()
    expected, interrupts = answer(model), 0
    with Bystander(model) as answers:
        for _ in range(150):
            timer = threading.Timer(delays.uniform(0, 0.005), signal.pthread_kill, (main, signal.SIGINT))
            try:
                timer.start()
                for _ in model.stream("Talk.", max_tokens=500, ignore_eos=True):
                    pass
                timer.join()
                time.sleep(0.01)
            except KeyboardInterrupt:
                interrupts += 1
    assert interrupts > 100
    assert answers and all(got == expected for got in answers)
    assert answer(model) == expected


@posix_only
@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # of forking with threads
@pytest.mark.parametrize("name", ["smolvlm", "gemma-3"])
def test_a_child_forked_while_another_thread_is_answering_answers_rightly(name, monkeypatch):
    monkeypatch.setattr("visum.backends.cpu.executable.SLICE_SECONDS", 1e-9)  # so that a fork falls inside a step
    model, context = load(tiny.checkpoint(name), threads=2), multiprocessing.get_context("fork")
    expected = answer(model)
    with Bystander(model) as answers:
        for delay in (0.001, 0.01, 0.03):
            time.sleep(delay)
            child = context.Process(target=lambda: os._exit(answer(model) != expected))
            child.start()
            child.join(DEADLINE)
            child.kill()
            assert child.exitcode == 0
    assert answers and all(got == expected for got in answers)


@pytest.mark.parametrize(("backend", "precision"), [("cpu", "exact"), ("cpu", "fast"), ("numpy", "exact")])
def test_one_sequences_nan_fails_only_that_request(backend, precision, tmp_path):
    folder, settings = copy("smolvlm", tmp_path), {"backend": backend, "precision": precision}
    sound = load(folder, **settings)
    with edit_tensors(folder) as tensors:
        tensors["model.text_model.embed_tokens.weight"][sound._family.token("~")] = np.nan
    model, sound, options = load(folder, **settings), load(tiny.checkpoint("smolvlm"), **settings), {"max_tokens": 3}
    prompts = ["Count.", "Count" + "~" * 70, "Count to 9."]
    before, poisoned, after = (model.stream(prompt, **options) for prompt in prompts)
    with pytest.raises(visum.ModelError, match="not numbers"):
        poisoned.result()
    # The last is given the pages that held the NaNs.
    answers = [before.result(), after.result(), model.ask("Count on and on and on.", **options)]
    for got, prompt in zip(answers, [*prompts[::2], "Count on and on and on."], strict=True):
        expected = sound.ask(prompt, **options)
        assert got.output_ids == expected.output_ids
        assert got.logprobs == pytest.approx(expected.logprobs, abs=1e-4 if backend == "numpy" else 0)


@pytest.mark.parametrize("left", ["nothing", "a stream", "a conversation"])
def test_a_dropped_model_frees_its_memory_and_its_thread(left):
    others = set(threading.enumerate())
    model = load(tiny.checkpoint("lfm2-vl"))
    model.ask([PICTURE, "Read it."], max_tokens=2)
    if left == "a stream":
        next(model.stream("Talk.", max_tokens=500, ignore_eos=True))
    elif left == "a conversation":
        model.chat().ask("Hi", max_tokens=2)
    (thread,) = (thread for thread in set(threading.enumerate()) - others if thread.name == "visum engine")
    large = model._encoder.executable, model._decoder.executable, model._caches.prefixes._prefixes[0].state
    references = list(map(weakref.ref, large))
    del model, large
    thread.join(DEADLINE)  # with no collection: a cycle would keep the weights for as long as Python pleases
    assert not thread.is_alive()
    gc.collect()
    assert [reference() for reference in references] == [None] * 3
