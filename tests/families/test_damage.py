"""Unsupported and damaged models raise ModelError, and nothing else."""

import contextlib
import json
import random

import numpy as np
import pytest
import tiny
from tiny.variants import Pair, copy, edit_json, edit_tensors, load

from visum.checkpoint.sources import open_model
from visum.errors import ContextError, ImageError, ModelError
from visum.families.registry import open_family
from visum.preprocessing.plan import plan_within

JUNK = ["x", [[1], [2, 3]], {"a": 1}]  # in the place of a number
ODD_VALUES = [None, 0, -1, 1, 3, 10**9, 10**30, 1e308, 0.5, True, [], [0], {}, *JUNK]


@pytest.mark.parametrize(
    ("name", "file", "path", "value"),
    [
        ("smolvlm", "config", "text_config.rope_scaling", {"rope_type": "longrope", "factor": 8}),
        ("smolvlm", "config", "text_config.hidden_act", "relu"),
        ("smolvlm", "config", "vision_config.hidden_act", "relu"),
        ("smolvlm", "config", "text_config.num_hidden_layers", 10**12),
        ("smolvlm", "config", "quantization_config", {"quant_method": "awq"}),
        ("smolvlm", "preprocessor_config", "resample", 0),
        ("smolvlm", "preprocessor_config", "do_resize", False),
        ("lfm2-vl", "config", "text_config.conv_bias", True),
        ("lfm2-vl", "config", "text_config.layer_types", ["conv", "sliding_attention", "conv", "conv"]),
        ("lfm2-vl", "config", "vision_feature_layer", 1),
        ("llava-1.5", "config", "vision_feature_select_strategy", "full"),
        ("llava-1.5", "config", "vision_feature_layer", -9),
        ("llava-1.5", "config", "text_config.model_type", "gemma"),
        ("llava-1.5", "preprocessor_config", "do_pad", True),
        ("llava-1.6", "preprocessor_config", "image_grid_pinpoints", [[336, 500]]),
        ("nanollava", "config", "mm_projector_type", "linear"),
        ("nanollava", "config", "use_sliding_window", True),
        ("granite-vision", "config", "use_image_newline_parameter", False),
        ("locate-anything", "config", "use_llm_lora", 8),
        ("locate-anything", "config", "text_config.block_size", 8),
    ],
)
def test_an_unsupported_option_is_named(name, file, path, value, tmp_path):
    folder = copy(name, tmp_path)
    *sections, key = path.split(".")
    with edit_json(folder / f"{file}.json") as content:
        (content[sections[0]] if sections else content)[key] = value
    with pytest.raises(ModelError, match=key):
        load(folder)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("llama.rope.scaling.type", "longrope", "rope.scaling.type"),
        ("llama.expert_count", 8, "expert_count"),
        ("llama.rope.dimension_count", 8, "dimension_count"),
        ("llama.block_count", 1, r"do not call for: blk\.1\."),
        ("visum.format_version", 2, "a newer visum"),
    ],
)
def test_an_unsupported_gguf_key_is_named(key, value, message, tmp_path):
    pair = Pair("smolvlm", tmp_path)
    pair.text.keys[key] = value
    with pytest.raises(ModelError, match=message):
        load(*pair.save())


def places(values):
    for key, value in values.items():
        if not key.startswith(("tokenizer.", "general.")):
            yield values, key
        if isinstance(value, dict):
            yield from places(value)


def outcome(source, sound):
    """Whether the files are "refused", or describe the `sound` model, or another, which must then record and plan."""
    try:
        described = open_family(source)
        if described.parts == sound.parts:
            return "same"
        described.record()
        plan_within(described.preprocessing, (1500, 700), None)
    except ModelError:
        return "refused"
    return "other"


@pytest.mark.parametrize(("name", "gguf"), [(n, False) for n in tiny.NAMES] + [(n, True) for n in tiny.GGUF_NAMES])
def test_a_setting_that_counts_refuses_junk_and_no_value_is_a_fault(name, gguf):
    if gguf:
        source = open_model(*tiny.gguf_pair(name))
        files = [source.text.metadata, source.mmproj.metadata]
    else:
        source = open_model(tiny.checkpoint(name))
        files = [source.settings(f"{file}config.json") for file in ("", "preprocessor_", "processor_")]
    for settings in files:
        settings.values = dict(settings.values)
    sound, counting = open_family(source), set()
    for values, key in [place for settings in files for place in places(settings.values)]:
        kept, outcomes = values[key], {}
        for values[key] in ODD_VALUES:
            try:
                outcomes[repr(values[key])] = outcome(source, sound)
            except Exception as fault:
                pytest.fail(f"{key} = {values[key]!r} gives {fault!r}")
        values[key] = kept
        if type(kept) in (int, float) and set(outcomes.values()) != {"same"}:
            counting.add(key.rpartition(".")[2])
            assert [outcomes[repr(junk)] for junk in JUNK] == ["refused"] * len(JUNK), key
    assert counting >= ({"embedding_length", "block_count"} if gguf else {"hidden_size", "num_hidden_layers"})


@pytest.mark.parametrize("name", tiny.NAMES)
def test_a_changed_number_that_loads_also_runs(name, tmp_path):
    """Of the changes that give another model, five must get as far as an answer."""
    folder, generator = copy(name, tmp_path), random.Random(0)
    paths = [path for path in sorted(folder.glob("*config.json")) if "tokenizer" not in path.name]
    contents = {path: json.loads(path.read_text(encoding="utf-8")) for path in paths}
    changes = [
        (path, values, key, changed)
        for path, content in contents.items()
        for values, key in places(content)
        if type(values[key]) in (int, float)
        for changed in (1, 2, values[key] + 1, values[key] * 2, 10**12)
    ]
    sound, logprobs = open_family(open_model(folder)), []
    for path, values, key, changed in generator.sample(changes, len(changes)):
        kept, values[key] = values[key], changed
        path.write_text(json.dumps(contents[path]), encoding="utf-8")
        if outcome(open_model(folder), sound) == "other":
            with contextlib.suppress(ContextError, ImageError):
                logprobs += load(folder).ask("Hi", [tiny.picture(40, 30)], max_tokens=1).logprobs
        values[key] = kept
        path.write_text(json.dumps(contents[path]), encoding="utf-8")
        if len(logprobs) == 5:
            break
    assert len(logprobs) == 5
    assert all(-20 < logprob <= 0 for logprob in logprobs)


@pytest.mark.parametrize("name", tiny.NAMES)
def test_every_missing_or_misshapen_tensor_is_refused(name):
    source = open_model(tiny.checkpoint(name))
    tensors = source.tensors

    def used(changes):
        source.tensors = {key: tensor for key, tensor in (tensors | changes).items() if tensor}
        with contextlib.suppress(ModelError):
            return set(open_family(source).record().weights.used)

    whole = used({})
    for key, tensor in tensors.items():
        without = used({key: None})
        if without != whole:  # or else the reference, too, leaves it unused
            assert without in (None, whole - {"output.weight"}), key  # a tied head may be stored as well
            assert used({key: tensor.reshape(1, *tensor.shape, 1)}) is None, key


def test_weights_that_are_not_numbers(tmp_path):
    folder = copy("smolvlm", tmp_path)
    with edit_tensors(folder) as tensors:
        tensors["model.text_model.layers.0.mlp.up_proj.weight"][3, 5] = np.nan
    with pytest.raises(ModelError, match="not numbers"):
        load(folder).ask("Hi", max_tokens=1)
