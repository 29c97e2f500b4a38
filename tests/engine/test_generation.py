import json
import math
import shutil
import warnings

import numpy as np
import pytest
import tiny

import visum
from visum.api.convert import convert
from visum.checkpoint.settings import Settings
from visum.engine.generation import LogitRules, check_generation
from visum.engine.options import with_sampling_defaults
from visum.engine.sampling import Sampler

PROMPT = [tiny.picture(40, 30), "What is it? What is it?"]


def settings(**keys):
    return Settings(keys, "generation_config.json")


@pytest.fixture
def configured(tmp_path):
    """A copy of a tiny checkpoint with more keys in its generation_config.json."""

    def write(**keys):
        folder = shutil.copytree(tiny.checkpoint("lfm2-vl"), tmp_path / "model", dirs_exist_ok=True)
        path = folder / "generation_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | keys))
        return folder

    return write


@pytest.fixture(scope="module")
def plain():
    return visum.load(tiny.checkpoint("lfm2-vl"), precision="exact").ask(PROMPT, max_tokens=12)


def changes(ids):
    """Settings that each part from the answer `ids`."""
    unused = next(token for token in range(70, 100) if token not in ids)
    return [
        {"repetition_penalty": 0.3},
        {"no_repeat_ngram_size": 1, "sequence_bias": [[[ids[0]], 50.0]]},
        {"suppress_tokens": [ids[2], 10**6]},
        {"begin_suppress_tokens": [ids[0], ids[3]]},
        {"bad_words_ids": [ids[1:3], [unused]]},
        {"sequence_bias": [[[ids[1], unused], 40.0], [[ids[5]], -math.inf]]},
        {"eos_token_id": ids[1], "min_new_tokens": 4},
    ]


def test_answers_equal_those_of_generate(configured, plain):
    transformers = pytest.importorskip("transformers")
    from tiny.references import Transformers

    reference = Transformers(tiny.checkpoint("lfm2-vl"))
    ids = plain.output_ids
    for keys in [*changes(ids), {"eos_token_id": ids[1], "min_length": len(plain.prompt_ids) + 2}]:
        folder = configured(**keys)
        reference.model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
        got = visum.load(folder, precision="exact").ask(PROMPT, max_tokens=12).output_ids
        assert got == reference.answer(PROMPT, 12)["output_ids"], keys
        assert got != ids[: len(got)], keys


def test_logits_equal_those_of_transformers_processors():
    torch = pytest.importorskip("torch")
    reference = pytest.importorskip("transformers.generation.logits_process")
    random = np.random.default_rng(0)

    def tokens(most, least=1):
        return random.integers(6, size=random.integers(least, most + 1)).tolist()

    for _ in range(300):
        prompt, output, logits = tokens(9), tokens(4, 0), random.normal(size=12).astype(np.float32)
        keys = {
            "sequence_bias": [[tokens(3), random.normal()] for _ in range(8)],
            "repetition_penalty": 1.3,
            "no_repeat_ngram_size": int(random.integers(1, 5)),
            "bad_words_ids": [[4, 4], tokens(2), tokens(3)],
            "min_new_tokens": int(random.integers(1, 3)),
            "suppress_tokens": [7],
            "begin_suppress_tokens": [8, 9],
        }
        scores = torch.tensor(logits[None])
        for processor in (
            reference.SequenceBiasLogitsProcessor(keys["sequence_bias"]),
            reference.RepetitionPenaltyLogitsProcessor(1.3),
            reference.NoRepeatNGramLogitsProcessor(keys["no_repeat_ngram_size"]),
            reference.NoBadWordsLogitsProcessor(keys["bad_words_ids"], [2]),
            reference.MinNewTokensLengthLogitsProcessor(len(prompt), keys["min_new_tokens"], [2]),
            reference.SuppressTokensLogitsProcessor([7]),
            reference.SuppressTokensAtBeginLogitsProcessor([8, 9], len(prompt)),
        ):
            scores = processor(torch.tensor([prompt + output]), scores)
        generation = settings(**keys)
        rules = LogitRules(generation, prompt, 12, {2})
        sampler = Sampler(with_sampling_defaults({}, generation), prompt, 12, {2}, False, rules)
        np.testing.assert_allclose(sampler.adjusted(logits, output), scores[0], atol=1e-5, err_msg=str(keys))


def test_a_converted_file_keeps_every_setting(configured, plain, tmp_path):
    mmproj = tiny.gguf_pair("lfm2-vl")[1]
    for keys in [*changes(plain.output_ids), {"max_new_tokens": 3}, {"stop_strings": [plain.text[2:4]]}]:
        folder = configured(**{"max_new_tokens": 12} | keys)
        converted = visum.load(convert(folder, "f32", tmp_path / "text.gguf"), mmproj, precision="exact").ask(PROMPT)
        assert converted.output_ids == visum.load(folder, precision="exact").ask(PROMPT).output_ids, keys
        assert converted.output_ids != plain.output_ids, keys


def test_the_checkpoints_limit_holds_until_the_user_gives_one(configured, plain):
    def length(keys, **options):
        return len(visum.load(configured(**keys), context=len(plain.prompt_ids) + 9).ask(PROMPT, **options).output_ids)

    assert length({"max_new_tokens": 2, "max_length": 4096}) == 2
    assert length({"max_new_tokens": 2}, max_tokens=5) == 5
    assert length({"max_length": len(plain.prompt_ids) + 3}) == 3
    assert length({"max_length": 20}) == 9


def test_a_stop_string_can_be_a_control_token(configured):
    model = visum.load(configured(stop_strings=["<|im_start|>"]))
    start = model.ask("<|im_start|>", raw=True, max_tokens=0).prompt_ids[-1]
    answer = model.ask("Hi", logit_bias={start: 1000}, max_tokens=5)
    assert (answer.output_ids, answer.text, answer.finish_reason) == ([start], "", "stop")


def test_a_grammar_wins_where_the_checkpoint_bans_all_that_it_allows(configured):
    model = visum.load(configured(no_repeat_ngram_size=1, min_new_tokens=30))
    assert model.ask("Hi", grammar='root ::= "7777"').text == "7777"


def test_a_sampler_that_visum_lacks_refuses_only_sampled_answers(configured, plain):
    model = visum.load(configured(do_sample=True, typical_p=0.5), precision="exact")
    with pytest.raises(visum.RequestError, match=r"typical_p = 0\.5"):
        model.ask(PROMPT)
    assert model.ask(PROMPT, temperature=0, max_tokens=12).output_ids == plain.output_ids


@pytest.mark.parametrize(
    "keys",
    [
        {"guidance_scale": 2},
        {"penalty_alpha": 0.6},
        {"forced_eos_token_id": 2},
        {"encoder_repetition_penalty": 1.2},
        {"exponential_decay_length_penalty": [5, 1.1]},
        {"bad_words_ids": [3]},
        {"bad_words_ids": [[]]},
        {"sequence_bias": [[[3], "high"]]},
        {"sequence_bias": {"3": 1.0}},
        {"suppress_tokens": ["a"]},
        {"no_repeat_ngram_size": -1},
        {"max_new_tokens": 0},
        {"repetition_penalty": "1.1"},
    ],
    ids=str,
)
def test_a_key_that_cannot_be_followed_is_named(keys):
    with pytest.raises(visum.ModelError, match=f"generation_config.json: {min(keys)}"):
        check_generation(settings(**keys))


@pytest.mark.parametrize("key", ["num_beams", "made_up"])
def test_beams_and_unknown_keys_get_a_warning(key):
    with pytest.warns(UserWarning, match=key):
        check_generation(settings(**{key: 4}))


def test_every_key_of_transformers_is_known_and_its_defaults_are_accepted():
    config = pytest.importorskip("transformers").GenerationConfig()
    with warnings.catch_warnings(action="error"):
        check_generation(settings(**config._get_default_generation_params()))
    for key in config.to_dict():
        with warnings.catch_warnings(record=True, action="always") as caught:
            try:
                check_generation(settings(**{key: 1}))
            except visum.ModelError as error:
                assert key.split("_")[0] in str(error)
        assert not caught, key
