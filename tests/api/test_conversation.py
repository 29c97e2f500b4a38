import pytest
import tiny

import visum
from visum import Message

PICTURE = tiny.picture(90, 70)


@pytest.mark.filterwarnings("ignore::UserWarning")  # the licence notice
@pytest.mark.parametrize("name", tiny.NAMES)
def test_later_turns_reuse_the_state_and_equal_a_fresh_run(name, encoded):
    model = visum.load(tiny.checkpoint(name), precision="exact", cache_mb=0)
    chat = model.chat(system="Be brief.")
    earlier = chat.ask("What is it?", PICTURE, max_tokens=6)
    for prompt, images in [("And then?", []), ("And this?", [tiny.picture(40, 50, 1)]), ("Compare.", [])]:
        encoded.clear()
        answer = chat.ask(prompt, images, max_tokens=6)
        assert len(encoded) == len(images)
        assert answer.cached_tokens >= len(earlier.prompt_ids)
        fresh = model.ask(chat.messages[:-1], system="Be brief.", max_tokens=6)
        assert (fresh.cached_tokens, fresh.prompt_ids, fresh.output_ids) == (0, answer.prompt_ids, answer.output_ids)
        assert answer.logprobs == pytest.approx(fresh.logprobs, abs=1e-4)
        earlier = answer


@pytest.mark.parametrize("name", ["smolvlm", "lfm2-vl", "nanollava"])
def test_the_next_prompt_spells_an_answer_as_the_model_did(name):
    """SmolVLM's template writes a space before an earlier answer, and the others do not."""
    chat = visum.load(tiny.checkpoint(name)).chat()
    first = chat.ask("Hi", grammar='root ::= " 42"')
    second = chat.ask("More", max_tokens=1)
    said = first.prompt_ids + first.output_ids
    assert second.prompt_ids[: len(said)] == said
    assert second.cached_tokens == len(said) - 1  # the end token was never read


def test_failed_and_stopped_turns_leave_no_trace(model):
    chat, undisturbed = model.chat(), model.chat()
    for conversation in (chat, undisturbed):
        conversation.ask("Hi", PICTURE, max_tokens=4)
    with pytest.raises(visum.ImageError):
        chat.ask("And this?", "missing.png")
    with chat.stream("Go on.", ignore_eos=True) as stream:
        next(stream), next(stream)
    got, expected = chat.ask("Again.", max_tokens=4), undisturbed.ask("Again.", max_tokens=4)
    assert (got.prompt_ids, got.output_ids) == (expected.prompt_ids, expected.output_ids)
    assert got.logprobs == pytest.approx(expected.logprobs, abs=1e-4)


def test_a_picture_is_kept_as_it_was(model, encoded):
    chat, frame = model.chat(), PICTURE.copy()
    first = chat.ask("Hi", frame, max_tokens=2)
    frame[:] = 0
    second = chat.ask("More", max_tokens=3)
    assert len(encoded) == 1
    turns = [Message("user", [PICTURE, "Hi"]), Message("assistant", first.text), Message("user", "More")]
    assert second.logprobs == pytest.approx(model.ask(turns, max_tokens=3).logprobs, abs=1e-4)


def test_clear_keeps_only_the_system_message(model):
    chat = model.chat(system="Be brief.")
    chat.ask("Hi", PICTURE, max_tokens=2)
    unfinished = chat.stream("More", max_tokens=2)
    chat.clear()
    unfinished.result()
    assert chat.ask("New", max_tokens=1).prompt_ids == model.ask("New", system="Be brief.", max_tokens=0).prompt_ids


@pytest.mark.real_weights
def test_a_second_question_to_smolvlm_encodes_nothing(encoded, pytestconfig):
    chat = visum.load("HuggingFaceTB/SmolVLM-256M-Instruct").chat()
    receipt = pytestconfig.rootpath / "examples" / "receipt.png"
    first = chat.ask("What is the total?", receipt, image_max_tokens=64, max_tokens=20)
    second = chat.ask("What is the name of the shop?", image_max_tokens=64, max_tokens=20)
    assert ("9.8" in first.text, "harbour bakery" in second.text.lower()) == (True, True)
    assert (len(encoded), second.cached_tokens) == (1, len(first.prompt_ids) + len(first.output_ids) - 1)
