"""Video against transformers: answers, and the frames, sizes and prompts of clips of every length."""

from dataclasses import replace
from functools import cache

import pytest
import tiny
from tiny import videos
from tiny.clips import lossless
from tiny.variants import EXACT, Editable, Pair, assert_matches, copy, edit_json, family, load

import visum
from visum.api.convert import convert
from visum.preprocessing.video import Stretch

clip = cache(lossless)


def cases(name, *wanted):
    for case, outline in videos.PROMPTS.items():
        if (stored := videos.stored().get(f"{name} {case}")) and (not wanted or case in wanted):
            prompt = [part if isinstance(part, str) else made(part, stored["seed"]) for part in outline]
            ids = [token for run in stored["prompt_ids"] for token in tiny._expand(run)]
            yield tiny.Case(case, prompt, ids, stored["image_tokens"], stored["output_ids"], stored["logprobs"], {})


def made(part, seed):
    return tiny.picture(*part, seed) if len(part) == 2 else visum.Video(clip(*part, seed))


@pytest.mark.parametrize("name", videos.NAMES)
def test_answers(name):
    assert_matches(load(videos.checkpoint(name)), cases(name))
    assert_matches(load(videos.checkpoint(name), precision="fast"), cases(name, "odd"), 0.05)
    assert_matches(load(videos.checkpoint(name), backend="numpy"), cases(name, "odd"))


@pytest.mark.parametrize("name", ["qwen2.5-vl", "qwen3-vl"])
def test_torch(name):
    pytest.importorskip("torch")
    assert_matches(load(tiny.checkpoint(name), backend="torch", device="cpu"), cases(name, "with-pictures"), 5 * EXACT)


@pytest.mark.parametrize("name", videos.SAMPLERS)
def test_conversion_keeps_the_video_settings(name, tmp_path):
    model = load(*(convert(videos.checkpoint(name), "f32", tmp_path, mmproj) for mmproj in (False, True)))
    assert model.takes_video
    assert_matches(model, cases(name, "long"))


@pytest.mark.parametrize("name", ["smolvlm2", "qwen2.5-vl", "qwen3.5"])
def test_the_built_in_templates_place_a_video(name):
    own = family(videos.checkpoint(name)).template_names[0]
    [case] = cases(name, "odd")
    ids = load(videos.checkpoint(name), chat_template=own).ask(case.prompt, max_tokens=0).prompt_ids
    assert str(case.prompt_ids[:-3])[1:-1] in str(ids)  # Qwen's add a system turn, or the opening of a thought


def published(name, folder):
    """The sampling of a GGUF pair that records nothing of video."""
    pair = Pair(name, folder)
    pair.mmproj.drop("clip.vision.image_min_pixels", "clip.vision.image_max_pixels")
    return family(*pair.save()).video_sampling


@pytest.mark.parametrize("name", videos.SAMPLERS)
def test_frames_sizes_and_prompts(name, tmp_path):
    own = family(videos.checkpoint(name)).video_sampling if name == "smolvlm2" else published(name, tmp_path)
    digests, wrong = videos.stored()[f"{name} sampling"], []
    for digest, (count, rate, size, fps, most) in zip(digests, videos.random_clips(len(digests)), strict=True):
        groups = replace(own, fps=fps, max_frames=most).plan(
            Stretch(range(count), rate, size, float(count / rate)), None
        )
        frames = sorted({frame for group in groups for frame in group.frames})
        text = "".join(entry if isinstance(entry, str) else "#" for group in groups for entry in group.plan.layout)
        times = [group.plan.time for group in groups if group.plan.time is not None]
        if videos.digest(frames, groups[0].plan.views[0], text, times) != digest:
            wrong.append((count, rate, size, fps, most))
    assert wrong == []


@pytest.mark.parametrize("name", ["qwen2-vl", "qwen3-vl"])
def test_a_lone_frame_fills_its_pair_as_a_picture_does(name):
    """The reference refuses such a clip."""
    model, picture = load(tiny.checkpoint(name)), tiny.picture(140, 112)
    model.ask("?", videos=lossless(1, 10, 140, 112), max_tokens=1)
    model.ask("?", [picture], max_tokens=1)
    of_video, of_picture = model._caches.images._rows.values()
    assert (of_video == of_picture).all()


def test_smolvlm2_is_known_by_name_in_a_file_with_no_record(tmp_path):
    text, mmproj = (convert(videos.checkpoint("smolvlm2"), "f32", tmp_path, mmproj) for mmproj in (False, True))
    (older := Editable(mmproj)).drop("visum.video.")
    assert not family(text, older.save(tmp_path / "first")).takes_video
    older.keys["general.name"] = "SmolVLM2 256M Video Instruct"
    model = load(text, older.save(tmp_path / "second"))
    assert model.takes_video
    assert_matches(model, cases("smolvlm2", "odd"))


@pytest.mark.parametrize("change", [{"image_mean": [0.1] * 3}, {"cap_pixels_per_frame": True}, {"fps": -1}])
def test_video_settings_that_cannot_be_followed_refuse_only_video(change, tmp_path):
    with edit_json((folder := copy("qwen3-vl", tmp_path)) / "video_preprocessor_config.json") as settings:
        settings |= change
    assert_matches(model := load(folder), [tiny.case("qwen3-vl", "picture")])
    with pytest.raises(visum.ModelError, match=next(iter(change))):
        model.ask("?", videos=clip(3, 10, 40, 40))
