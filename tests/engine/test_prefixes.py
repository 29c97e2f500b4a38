"""A cached prefix, a neighbour in the step and the size of a chunk never change a bit of an answer."""

from functools import cache

import pytest
import tiny
from tiny.families.gemma3 import WINDOW
from tiny.variants import load

from visum.engine.caches import Caches
from visum.ops.state import MOST_SNAPSHOTS

PAGE = 32  # positions
FIRST, SECOND, OTHER = (tiny.picture(190, 130 + 20 * seed, seed) for seed in range(3))
TAIL = "".join(f" {number}" for number in range(40))  # a token for each character, so several windows and pages
OPTIONS = {"max_tokens": 5, "ignore_eos": True, "image_max_tokens": 40}
PROMPTS = [
    ["Look: ", FIRST, " and ", SECOND, TAIL],
    ["Look: ", FIRST, " and ", SECOND, TAIL],
    *(["Look: ", FIRST, " and ", SECOND, TAIL[:cut] + "?"] for cut in (100, 70, 31, 1, 0)),
    ["Look: ", FIRST, " and ", SECOND, TAIL + TAIL],
    ["Look: ", FIRST, " and ", OTHER, TAIL],
    ["Look: ", FIRST, SECOND],
    ["Look: ", FIRST],
    ["Look: ", OTHER, " and ", SECOND],
    [TAIL, FIRST, "?"],
    [TAIL, SECOND, "?"],
    [TAIL[:50], SECOND, "?"],
]
# Windows and whole pictures; positions on three axes; recurrent state; a window on every layer; delta nets and
# experts; latent attention; KV slots that layers share.
every_kind = pytest.mark.parametrize(
    "name", ["gemma-3", "qwen3-vl", "lfm2-vl", "mistral-window", "qwen3.5-moe", "kimi-vl", "gemma-4"]
)


def bits(answer):
    return answer.prompt_ids, answer.output_ids, answer.logprobs


def chunked(name, rows, **settings):
    model = load(tiny.checkpoint(name), **settings)
    model._decoder.rows_per_step = rows
    return model


@cache
def fresh(name, precision="exact"):
    model = load(tiny.checkpoint(name), precision=precision, cache_mb=0)
    return [bits(model.ask(prompt, **OPTIONS)) for prompt in PROMPTS]


@every_kind
@pytest.mark.parametrize(("precision", "rows"), [("exact", 512), ("exact", 13), ("fast", 33)])
def test_cached_answers_equal_fresh_ones(name, precision, rows):
    model = chunked(name, rows, precision=precision)
    answers = [model.ask(prompt, **OPTIONS) for prompt in PROMPTS]
    assert list(map(bits, answers)) == fresh(name, precision)
    assert all(answer.cached_tokens > answer.image_tokens for answer in answers[1:8])  # both pictures were skipped


@every_kind
@pytest.mark.parametrize(("precision", "cache_mb"), [("exact", 64), ("fast", 0)])
def test_batched_answers_equal_fresh_ones(name, precision, cache_mb):
    model, streams = chunked(name, 72, precision=precision, parallel=6, cache_mb=cache_mb), []
    for prompt in PROMPTS:
        streams.append(model.stream(prompt, **OPTIONS))
        if len(streams) % 4 == 0:
            next(streams[-3])
    assert [bits(stream.result()) for stream in streams] == fresh(name, precision)


@every_kind
def test_a_prompt_that_was_given_up_halfway_is_continued(name):
    """Its state may end inside a picture, unless the picture's rows all see each other."""
    model, ends = chunked(name, 13), []
    for share in (0.05, 0.12, 0.2, 0.3, 0.6):

        def give_up(stage, done, share=share):
            if stage == "prefill" and done > share:
                raise KeyboardInterrupt

        model._caches = Caches(64 << 20)
        with pytest.raises(KeyboardInterrupt):
            model.ask(PROMPTS[0], progress=give_up, **OPTIONS)
        answer = model.ask(PROMPTS[0], **OPTIONS)
        assert bits(answer) == fresh(name)[0]
        ends.append(answer.cached_tokens)
    inside = [end for end in ends if answer.prompt_ids[end - 1 : end + 1] == [model._family.placeholder] * 2]
    assert max(ends) > 2 * PAGE
    assert bool(inside) == (name != "gemma-3")


@every_kind
def test_a_conversation_equals_its_turns_asked_afresh(name):
    model, earlier = chunked(name, 40, cache_mb=0), None
    chat, options = model.chat(), OPTIONS | {"max_tokens": 30, "grammar": "root ::= [0-7]{60}", "ignore_eos": False}
    for prompt in [[FIRST, "?"], TAIL, ["And ", SECOND, OTHER], "More.", "More.", [FIRST, "Again."]]:
        answer = chat.ask(prompt, **options)
        assert bits(answer) == bits(model.ask(chat.messages[:-1], **options))
        assert not earlier or answer.cached_tokens >= len(earlier.prompt_ids)
        earlier = answer


@pytest.mark.parametrize(("name", "groups"), [("smolvlm", 1), ("gemma-3", 2)])
def test_a_prefix_hit_copies_only_the_page_that_is_partly_filled(name, groups):
    model = load(tiny.checkpoint(name))
    model.ask([TAIL, FIRST, "What is it?"], **OPTIONS)
    second = model.ask([TAIL, FIRST, "Read it."], **OPTIONS)
    old, new = (prefix.state for prefix in model._caches.prefixes._prefixes)
    whole = second.cached_tokens // PAGE
    assert (len(new.pages), whole >= 4, second.cached_tokens % PAGE > 0) == (groups, True, True)
    for theirs, ours in zip(old.pages, new.pages, strict=True):
        assert all(page is None or page is theirs[index] for index, page in enumerate(ours[:whole]))
        assert ours[whole] is not theirs[whole]
    shared = sum(page.nbytes for pages in new.pages for page in pages[:whole] if page)
    assert model.cache_bytes["prefixes"] == old.nbytes + new.nbytes - shared


@pytest.mark.parametrize("cache_mb", [0, 64])
def test_a_long_answer_frees_the_pages_that_have_left_the_window(cache_mb):
    model = load(tiny.checkpoint("gemma-3"), cache_mb=cache_mb)
    stream = model.stream("Talk.", max_tokens=400, ignore_eos=True, speculate=False)
    model.ask("Keep it company.", max_tokens=330, ignore_eos=True, speculate=False)
    state = stream._request.state
    held = {window: sum(map(bool, pages)) for window, pages in zip(state.layout.windows, state.pages, strict=True)}
    assert held[None] >= 330 / PAGE
    assert held[WINDOW] <= 2 + bool(cache_mb)  # the snapshot at the prompt's end keeps one


@pytest.mark.parametrize("name", ["lfm2-vl", "mistral-window"])
def test_snapshots_are_bounded_and_counted(name):
    model = chunked(name, 16)
    answer = model.ask([FIRST, TAIL * 6], **OPTIONS)
    (state,) = (prefix.state for prefix in model._caches.prefixes._prefixes)
    lengths = {state.reachable(length) for length in range(state.length - 2 * PAGE)}
    pages = [page for group in state.pages for page in group if page]
    assert len(answer.prompt_ids) > 40 * 16
    if name == "lfm2-vl":
        assert len(lengths | {state.reachable(n) for n in range(state.length + 1)}) == 1 + MOST_SNAPSHOTS
        recurrent = (1 + MOST_SNAPSHOTS) * state.recurrent.nbytes  # the first is the blank one
    else:
        assert len(pages) <= 3 * MOST_SNAPSHOTS < len(state.pages[0])
        recurrent = 0
    assert model.cache_bytes["prefixes"] == sum(page.nbytes for page in pages) + recurrent
    again = model.ask([FIRST, "Another question."], **OPTIONS)
    assert again.cached_tokens > again.image_tokens  # the snapshot after the picture outlasted those of the chunks
