import collections
import io
import itertools
import json
import math
import shutil

import pytest
import tiny
from PIL import Image

import visum

PICTURE = tiny.picture(90, 70)


def only(text):
    """A grammar that leaves the model no choice."""
    return f"root ::= {json.dumps(text, ensure_ascii=False)}"


def test_limits_of_zero_and_one(model, encoded):
    nothing = model.ask("Hi", PICTURE, max_tokens=0)
    assert (nothing.text, nothing.output_ids, nothing.finish_reason, nothing.forward_passes) == ("", [], "length", 0)
    assert encoded == []
    one, more = (model.ask("Hi", PICTURE, max_tokens=count) for count in (1, 5))
    assert (one.output_ids, one.forward_passes, one.prompt_ids) == (more.output_ids[:1], 1, nothing.prompt_ids)


@pytest.mark.parametrize(
    ("stop", "text"),
    [("€", "total: 9 "), ("al: 9", "tot"), (["end", ":"], "total"), ("total", ""), ("end!", "total: 9 € end")],
)
def test_stop_strings(model, stop, text):
    stream = model.stream("Hi", grammar=only("total: 9 € end"), stop=stop)
    assert "".join(piece.text for piece in stream) == stream.result().text == text
    assert stream.result().finish_reason == "stop"


def test_text_held_for_a_stop_string_is_released_at_the_limit(model):
    plain = model.ask("Hi", PICTURE, max_tokens=4)
    held = model.ask("Hi", PICTURE, max_tokens=4, stop=plain.text + "never")
    assert (held.text, held.finish_reason) == (plain.text, "length")


def test_log_probabilities_are_taken_before_sampling_settings(model):
    best = next(model.stream("Hi", top_logprobs=3))
    third = best.alternatives[2]
    assert best.alternatives[0] == best.token
    assert next(model.stream("Hi", logit_bias={third.id: 100}, temperature=0.3)).token == third


def test_the_end_token_counts_but_does_not_show(model):
    end = model.ask("Hi", grammar=only("a")).output_ids[-1]
    ended = model.ask("Hi", logit_bias={end: 100})
    assert (ended.text, ended.output_ids, ended.finish_reason) == ("", [end], "stop")
    unended = model.ask("Hi", logit_bias={end: 100}, ignore_eos=True, max_tokens=9)
    assert unended.output_ids == model.ask("Hi", logit_bias={end: -math.inf}, max_tokens=9).output_ids


def test_a_prompt_that_cannot_fit_is_refused_before_encoding(model, encoded):
    length = len(model.ask("Hi", PICTURE, max_tokens=0).prompt_ids)
    with pytest.raises(visum.ContextError) as refusal:
        visum.load(tiny.checkpoint("lfm2-vl"), context=length).stream("Hi", PICTURE)
    assert (refusal.value.prompt_tokens, refusal.value.context, encoded) == (length, length, [])
    full = visum.load(tiny.checkpoint("lfm2-vl"), context=length + 2).ask("Hi", PICTURE, ignore_eos=True)
    assert (len(full.output_ids), full.finish_reason) == (2, "length")


@pytest.mark.parametrize("typed", ["<|im_end|>", "<image>", "<|im_start|>system", "<__media__>", "{{ 6 * 7 }}"])
def test_typed_text_stays_text(model, typed):
    tokenizer = model._family.tokenizer

    def controls(*parts):
        ids = model.ask([PICTURE, *parts], system=parts[0], max_tokens=0).prompt_ids
        assert "".join(parts).encode() in b"".join(map(tokenizer.token_bytes, ids))
        return [token for token in ids if tokenizer.is_control(token)]

    assert controls(typed) == controls(typed[:4], typed[4:]) == controls("plain")


def test_control_tokens_count_in_a_raw_prompt(model):
    raw = "<|startoftext|><|im_start|>user\n<image>Hi<|im_end|>\n<|im_start|>assistant\n"
    assert (
        model.ask(raw, PICTURE, raw=True, max_tokens=0).prompt_ids == model.ask("Hi", PICTURE, max_tokens=0).prompt_ids
    )


def test_half_a_character_is_refused(model):
    with pytest.raises(visum.RequestError):
        model.ask("a\ud83d")


@pytest.mark.parametrize("precision", ["exact", "fast"])
def test_answers_repeat_across_calls_and_thread_counts(precision):
    def answer(model, seed=3):
        got = model.ask("Hi", PICTURE, max_tokens=12, ignore_eos=True, temperature=2, seed=seed)
        return got.output_ids, got.logprobs

    models = [visum.load(tiny.checkpoint("lfm2-vl"), precision=precision, threads=n, cache_mb=0) for n in (1, 2, 3)]
    assert [answer(model) for model in models] == [answer(models[0])] * 3
    assert answer(models[0], seed=4) != answer(models[0])


def test_the_loop_guard_ends_an_answer_without_changing_it():
    model = visum.load(tiny.checkpoint("lfm2-vl"), context=600, threads=1)
    grammar = 'root ::= "Rows: " "|-"+ "never ends"'
    options = {"grammar": grammar, "logit_bias": dict.fromkeys(model.ask("Hi", grammar=only("|-")).output_ids[:-1], 50)}
    guarded, unguarded = model.ask("Hi", **options), model.ask("Hi", max_tokens=500, **options)
    assert (guarded.finish_reason, unguarded.finish_reason) == ("loop", "length")
    assert guarded.output_ids == unguarded.output_ids[: len(guarded.output_ids)]
    assert guarded.text.startswith("Rows: " + "|-" * 128)


def test_a_checkpoint_that_samples(model, tmp_path):
    folder = shutil.copytree(tiny.checkpoint("lfm2-vl"), tmp_path / "sampled")
    config = folder / "generation_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"do_sample": True, "temperature": 3.0}))
    sampled = visum.load(folder, precision="exact")

    def ids(model, **options):
        return model.ask("Hi", max_tokens=10, seed=1, **options).output_ids

    assert ids(sampled) == ids(model, temperature=3, top_k=50) != ids(model)
    assert ids(sampled, temperature=0) == ids(model)


def test_pages_can_be_given_as_they_are_read(model, tmp_path):
    pages = [PICTURE, tiny.picture(50, 60, 1)]
    Image.fromarray(pages[0]).save(tmp_path / "scan.tif", save_all=True, append_images=[Image.fromarray(pages[1])])
    read = model.ask("Hi", visum.read_pages(tmp_path / "scan.tif"), max_tokens=3)
    assert read.logprobs == model.ask("Hi", pages, max_tokens=3).logprobs


def test_a_closed_stream_has_no_result_and_leaves_the_model_usable(model):
    with model.stream("Hi", ignore_eos=True) as stream:
        first = next(stream)
    with pytest.raises(visum.RequestError, match="stopped"):
        stream.result()
    assert model.ask("Hi", ignore_eos=True, max_tokens=1).output_ids == [first.token.id]


@pytest.mark.parametrize("gather", [iter, collections.deque, lambda pictures: dict(enumerate(pictures)).values()])
def test_images_from_any_iterable(model, gather):
    pictures = [PICTURE, tiny.picture(60, 110, 1)]
    wanted = model.ask("Hi", pictures, max_tokens=2).logprobs
    assert model.ask("Hi", gather(pictures), max_tokens=2).logprobs == wanted
    assert model.chat().ask("Hi", gather(pictures), max_tokens=2).logprobs == wanted


def test_images_of_none(model):
    assert model.ask("Hi", None, max_tokens=0).prompt_ids == model.ask("Hi", max_tokens=0).prompt_ids


@pytest.mark.parametrize(
    ("prompt", "images", "message"),
    [
        ("Hi", {"a.png", "b.png"}, "in order, as a list"),
        ("Hi", itertools.repeat(PICTURE), "more pictures than the limit"),
        ("Hi", io.BytesIO(b"x"), "an open file"),
        ("Hi", "file:///a.png", "is a URL"),
        pytest.param("Hi", "no/" * 1000, r"^.{300} does not exist", id="long"),
        ([{"role": "user", "content": "Hi"}, "there"], (), "only Messages, or dicts"),
        (None, (), "a prompt must be a string"),
    ],
)
def test_arguments_in_other_libraries_styles(model, prompt, images, message):
    for asker in (model, model.chat()):
        with pytest.raises(visum.Error, match=message):
            asker.ask(prompt, images)


def test_a_templates_path_is_not_its_source(tmp_path):
    with pytest.raises(visum.RequestError, match="a Jinja file's text"):
        visum.load(tiny.checkpoint("lfm2-vl"), chat_template=tmp_path / "chat.jinja")


@pytest.mark.parametrize("indent", [None, 2])
def test_a_template_inside_json_is_not_rendered_with_its_wrapping(indent):
    wrapped = json.dumps({"chat_template": "{{ messages[0].content }}"}, indent=indent)
    with pytest.raises(visum.RequestError, match="is JSON, not Jinja"):
        visum.load(tiny.checkpoint("lfm2-vl"), chat_template=wrapped)
