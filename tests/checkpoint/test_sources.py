from pathlib import Path

import pytest
from checkpoint.model_files import save_checkpoint, save_projector, save_text_model

from visum.checkpoint import hub
from visum.checkpoint.sources import open_model
from visum.errors import ModelError


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(hub.HubModel, "download", lambda *_: pytest.fail("went to the hub"))


def names(pair):
    return pair.text.path.name, pair.mmproj.path.name


@pytest.mark.parametrize("name", ["a/Tiny", "a/Tiny/", "~/a/Tiny", "a/Tiny/config.json", "a/Tiny/model.safetensors"])
def test_ways_to_name_a_checkpoint(tmp_path, name):
    save_text_model(save_checkpoint(tmp_path / "a" / "Tiny") / "converted.gguf")
    checkpoint = open_model(name)
    assert (checkpoint.name, checkpoint.folder.resolve()) == ("Tiny", tmp_path / "a" / "Tiny")


def test_a_snapshot_folder_is_named_after_its_repository(tmp_path):
    assert open_model(save_checkpoint(tmp_path / "models--user--Tiny" / "snapshots" / "abc")).name == "Tiny"


def test_other_weights_are_not_passed_off_as_the_named_ones(tmp_path):
    (save_checkpoint(tmp_path) / "tuned.safetensors").write_bytes(b"x")
    with pytest.raises(ModelError, match="not one of this checkpoint's weight files"):
        open_model("tuned.safetensors")


@pytest.mark.parametrize(
    "name", ["models/x.gguf", "m/X.GGUF", "./foo", "foo", "a/b/c", "~/foo", "here/foo", "", Path("a/b")]
)
def test_a_mistyped_path_does_not_go_to_the_hub(tmp_path, name):
    (tmp_path / "here").mkdir()
    with pytest.raises(ModelError, match="no such file"):
        open_model(name)


@pytest.mark.parametrize("output", ["mm.2.weight", "mm.model.fc.weight"])
@pytest.mark.parametrize("name", ["mmproj.json", "."])
def test_the_pair_is_found_by_content(tmp_path, name, output):
    save_text_model(tmp_path / "mmproj.json")
    save_projector(tmp_path / "right", output=output)
    save_projector(tmp_path / "mmproj-wide.gguf", width=16)
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "broken.gguf").write_bytes(b"GGUF")
    assert names(open_model(name)) == ("mmproj.json", "right")


@pytest.mark.parametrize("name", [".visum-{}.partial", "{}.gguf.downloadInProgress", "{}.gguf.crdownload"])
def test_unfinished_files_are_not_taken_for_models(tmp_path, name):
    for save, kind in ((save_text_model, "text"), (save_projector, "projector")):
        save(tmp_path / kind)
        save(tmp_path / name.format(kind))
    assert names(open_model(tmp_path)) == ("text", "projector")


@pytest.mark.parametrize("base", [True, False])
@pytest.mark.parametrize("name", ["adapter_config.json", "adapter_model.safetensors"])
def test_an_adapter_is_not_dropped(tmp_path, name, base):
    if base:
        save_checkpoint(tmp_path)
    (tmp_path / name).write_text("{}")
    with pytest.raises(ModelError, match=rf"holds an adapter \({name}\).*--lora"):
        open_model(tmp_path)


def test_a_split_model_counts_once_in_its_folder(tmp_path):
    save_text_model(tmp_path / "m.gguf", split_max_tensors=2)
    save_projector(tmp_path / "p")
    assert names(open_model(tmp_path)) == ("m-00001-of-00002.gguf", "p")


@pytest.mark.parametrize(
    ("model", "mmproj", "cause"),
    [
        ("p1", "text", "the two are swapped"),
        ("p1", None, "p1: this is a projector file"),
        ("p1", "p2", "p1: this is a projector file"),
        ("text", "wide", "are both text models"),
        ("wide", "p1", "text model's width is 16 and the projector's is 8"),
        ("text", None, r"several projector files beside it fit \(p1, p2\)"),
        ("wide", None, r"no projector file of width 16 .*p1 has width 8, p2 has width 8.*cut: the file is truncated"),
        ("text", "absent", "absent: no such file"),
        ("text", "hf", "hf: not a regular file"),
        ("hf", "p1", "this is a checkpoint.*Leave out --mmproj"),
        (".", None, r"several GGUF models \(text, wide\)"),
        ("empty", None, "no config.json and no GGUF text model"),
        ("hf:nonsense", None, "not a hub name"),
    ],
)
def test_wrong_files_say_what_is_wrong(tmp_path, model, mmproj, cause):
    save_text_model(tmp_path / "text")
    save_text_model(tmp_path / "wide", width=16)
    save_projector(tmp_path / "p1")
    save_projector(tmp_path / "p2")
    (tmp_path / "cut").write_bytes(save_projector(tmp_path / "cut", width=16).read_bytes()[:-40])
    save_checkpoint(tmp_path / "hf")
    (tmp_path / "empty").mkdir()
    with pytest.raises(ModelError, match=cause):
        open_model(model, mmproj)


@pytest.mark.parametrize(
    ("name", "remedy"),
    [
        ("https://huggingface.co/some/Model-1.5/tree/main", "name: some/Model-1.5$"),
        ("hf:https://huggingface.co/some/Model", "name: some/Model$"),
        ("hf.co/some/Model:Q8_0", "name: some/Model:Q8_0$"),
        ("llava:7b", "write ollama:llava:7b$"),
        (None, "of type NoneType. Give its path"),
    ],
)
def test_names_from_other_places_get_the_spelling_to_use(name, remedy):
    with pytest.raises(ModelError, match=remedy):
        open_model(name)
