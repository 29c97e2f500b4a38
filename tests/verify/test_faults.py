"""Faults planted in visum's own code or files: verify must name the first stage that each one reaches, and why."""

from dataclasses import replace

import numpy as np
import pytest
import tiny
from PIL import Image

from visum.architectures.qwen3_vit import Qwen3Vit
from visum.engine.decoder_runner import DecoderRunner
from visum.engine.prompt import PreparedPrompt
from visum.families import lfm2_vl, llava, smolvlm
from visum.layers.encoder_graph import EncoderGraph, Grid
from visum.layers.graph import gather
from visum.layers.rope import GridRope
from visum.layers.step import Step
from visum.media import resample
from visum.preprocessing import square


def assert_found(report, stage, *phrases):
    first = report["first_difference"]
    assert first and first["stage"] == stage, first
    assert all(phrase in first["cause"] for phrase in phrases), first["cause"]


@pytest.fixture
def plain_table_resize(monkeypatch):
    resized = EncoderGraph.resized_positions
    monkeypatch.setattr(EncoderGraph, "resized_positions", lambda *arguments, **options: resized(*arguments))


def test_positions_without_antialiasing(verify, plain_table_resize):
    assert_found(verify("lfm2-vl", size=(640, 120)), "position embeddings", "16x16", "without antialiasing")


def test_sweep_finds_what_the_users_picture_cannot_show(verify, plain_table_resize):
    report = verify("lfm2-vl", "--sweep", size=(320, 320))
    assert_found(report, "position embeddings", "without antialiasing")
    differing = {tuple(picture["size"]) for picture in report["pictures"] if picture["cause"]}
    assert differing == {(23, 14), (1021, 87), (131, 701), (512, 224)}  # those with a side under 16 patches


def test_pixels_without_antialiasing(verify, monkeypatch):
    def plain_bicubic(pixels, size, name, backend):
        import torch

        batch = torch.tensor(pixels).permute(2, 0, 1)[None]
        return torch.nn.functional.interpolate(batch, size[::-1], mode="bicubic")[0].permute(1, 2, 0).numpy()

    monkeypatch.setattr(smolvlm, "resize", plain_bicubic)
    assert_found(verify("smolvlm", size=(900, 400)), "pixels", "lacks antialiasing")


def test_size_rounded_down_changes_the_token_count(verify, monkeypatch):
    monkeypatch.setattr(lfm2_vl, "round", int, raising=False)
    phrases = "takes 126 tokens", "the reference 140", "rounded the other way", "448x288", "448x320"
    assert_found(verify("lfm2-vl", size=(451, 310)), "prompt ids", *phrases)


def test_size_rounded_up_under_a_crop(verify, monkeypatch):
    monkeypatch.setattr(square, "int", lambda side: int(side) + 1, raising=False)
    assert_found(verify("llava-1.5", size=(151, 100)), "pixels", "displaced", "rounded the other way")


def test_padding_for_stretching(verify, monkeypatch):
    def pad(pixels, size, name, backend):
        scale = min(size[0] / pixels.shape[1], size[1] / pixels.shape[0])
        fitted = round(pixels.shape[1] * scale), round(pixels.shape[0] * scale)
        return square.centre_on(resample.resize(pixels, fitted, name, backend), size, (0, 0, 0))

    monkeypatch.setattr(lfm2_vl, "resize", pad)
    assert_found(verify("lfm2-vl", size=(451, 300)), "pixels", "visum pads the picture where the reference stretches")


def test_missing_start_and_end_tokens(verify, edited_pair):
    pair = edited_pair("lfm2-vl", {"visum.vision.use_image_special_tokens": False})
    assert_found(verify("lfm2-vl", pair=pair), "prompt ids", "lacks '<|image_start|>'", "lacks '<|image_end|>'")


@pytest.mark.parametrize(
    ("name", "step", "phrase"),
    [
        ("llava-1.5", -1, "row i-1"),  # the class token is kept, and the last patch lost
        ("nanollava", 1, "row i+1"),  # a class token that is not there is skipped
        ("smolvlm", 1, "patches are shifted"),
    ],
)
def test_patch_rows_shifted_by_one(verify, monkeypatch, name, step, phrase):
    def merge(graph, x, side):
        def blocks(grid):
            return np.minimum(grid.blocks(side) + step, grid.blocks(side).max())

        return gather(x, graph.indexes("blocks", "tokens", side**2, blocks))

    monkeypatch.setattr(EncoderGraph, "merge", merge)
    assert_found(verify(name), "projected rows", phrase)


@pytest.mark.parametrize("state", [1, 3])
def test_wrong_feature_layer(verify, monkeypatch, state):
    monkeypatch.setattr(llava, "_hidden_states", lambda *_: (state,))
    assert_found(verify("llava-1.5"), "projected rows", "feature layer", f"block {state}, and the reference 2")


@pytest.mark.parametrize("outtype", ["f32", "q8_0"])
def test_mmproj_with_a_wrong_pixel_mean(verify, edited_pair, outtype):
    pair = edited_pair("smolvlm", {"clip.vision.image_mean": [0.485, 0.456, 0.406]}, outtype=outtype)
    report = verify("smolvlm", pair=pair)
    assert_found(report, "pixels", "mean is (0.485, 0.456, 0.406), and the reference's is (0.5, 0.5, 0.5)")
    assert "deviation" not in report["first_difference"]["cause"]
    assert report["notes"] == ["tower.mean is (0.485, 0.456, 0.406), and in the checkpoint (0.5, 0.5, 0.5)"]


def test_pillow_for_torchvision(verify, monkeypatch):
    monkeypatch.setattr(
        lfm2_vl, "resize", lambda pixels, size, name, _: resample.resize_with_pillow(pixels, size, name)
    )
    assert_found(verify("lfm2-vl", size=(451, 300)), "pixels", "rounds differently")


def test_tiles_in_another_order(verify, monkeypatch):
    cut = smolvlm.cut_tiles
    monkeypatch.setattr(smolvlm, "cut_tiles", lambda *a: cut(*a)[::-1])
    assert_found(verify("smolvlm"), "pixels", "another order")


def test_wrong_padding_colour(verify, monkeypatch):
    centre = square.centre_on
    monkeypatch.setattr(square, "centre_on", lambda pixels, size, _: centre(pixels, size, (122, 116, 104)))
    assert_found(verify("nanollava"), "pixels", "(122, 116, 104), against (127, 127, 127)")


@pytest.mark.parametrize(
    ("name", "metadata", "stage", "phrase"),
    [
        ("lfm2-vl", {"clip.vision.image_resize_algo": "bilinear"}, "pixels", "softer"),
        ("smolvlm", {"visum.vision.activation": "quick_gelu"}, "tower block 1", "GELU"),
        ("lfm2-vl", {"visum.projector.activation": "gelu_tanh"}, "projected rows", "GELU"),
        ("smolvlm", {"llama.rope.freq_base": 1e4}, "first logits", "rope base"),
        ("granite-vision", {"granite.logit_scale": 4.0}, "first logits", "2 times"),
    ],
)
def test_wrong_metadata(verify, edited_pair, name, metadata, stage, phrase):
    report = verify(name, pair=edited_pair(name, metadata))
    assert_found(report, stage, phrase)
    assert len(report["notes"]) == 1


@pytest.mark.parametrize("outtype", ["f32", "q8_0"])
def test_damaged_tensor(verify, edited_pair, outtype):
    pair = edited_pair("smolvlm", tensors={"v.blk.1.attn_out.weight": np.flipud}, outtype=outtype)
    assert_found(verify("smolvlm", pair=pair), "tower block 2", "v.blk.1.attn_out.weight", "damaged")


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize(
    ("tensor", "stage"), [("v.blk.0.ffn_down.weight", "tower block 1"), ("blk.1.ffn_down.weight", "first logits")]
)
def test_one_value_that_is_no_number(verify, edited_pair, tensor, stage, value):
    def spoil(weights):
        weights[3, 5] = value
        return weights

    report = verify("smolvlm", pair=edited_pair("smolvlm", tensors={tensor: spoil}))
    assert_found(report, stage, tensor, "not numbers")
    assert [(each["matches"], each["error"]) for each in report["pictures"][0]["stages"][-2:]] == [(False, None)] * 2


def test_state_lost_after_the_prompt(verify, monkeypatch):
    step = DecoderRunner.step

    def forgetful(self, spans):
        return step(self, [replace(span, state=self.new_state()) if len(span.ids) == 1 else span for span in spans])

    monkeypatch.setattr(DecoderRunner, "step", forgetful)
    assert_found(verify("smolvlm"), "answer", "KV cache")


def test_locate_anything_pair_differs_from_its_checkpoint(verify, edited_pair):
    pair = edited_pair("locate-anything", {"clip.vision.image_std": [0.25, 0.5, 0.5]})
    assert_found(verify("locate-anything", pair=pair), "pixels", "deviation is (0.25, 0.5, 0.5)")


def test_tokenizer_class_that_ignores_the_file(verify, edited_checkpoint):
    folder = edited_checkpoint("smolvlm", "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    # The file's digit split leaves both line breaks together. GPT2Tokenizer's own split parts them.
    assert_found(verify("smolvlm", "-p", "a\\n\\n1. b", folder=folder), "prompt ids", "tokenizer.json")


def test_control_token_in_the_prompt(verify):
    assert_found(verify("smolvlm", "-p", "a<end_of_utterance>"), "prompt ids", "only text to visum")


def test_wrong_mean_on_a_plain_picture(command, edited_pair, tmp_path):
    Image.new("RGB", (40, 30), "white").save(tmp_path / "white.png")
    text, mmproj = edited_pair("smolvlm", {"clip.vision.image_mean": [0.4, 0.5, 0.5]})
    words = "-m", text, "--mmproj", mmproj, "--against", tiny.checkpoint("smolvlm"), "--image", tmp_path / "white.png"
    status, out, _ = command(*words)
    assert status == 1
    table = {line[:21].strip(): line[21:].split()[:3] for line in out.splitlines()}
    assert table["prompt ids"] == ["0", "0", "ok"]
    assert table["pixels"] == ["26", "0.01", "DIFFERS"]  # a tenth of 255
    assert out.splitlines()[-2:] == [
        f"First difference: pixels, for {tmp_path / 'white.png'}.",
        "Likely cause: the same pixels are normalised differently: visum's pixel mean is (0.4, 0.5, 0.5), "
        "and the reference's is (0.5, 0.5, 0.5).",
    ]


def test_position_table_with_other_corners(verify, plain_table_resize):
    assert_found(verify("qwen3-vl"), "position embeddings", "corner")


def test_patches_turned_by_column_for_row(verify, monkeypatch):
    rotation = GridRope.rotation
    monkeypatch.setattr(GridRope, "rotation", lambda rope, cells: rotation(rope, cells[:, ::-1]))
    assert_found(verify("qwen3-vl"), "tower block 1", "rotation")


def test_deepstack_from_the_wrong_blocks(verify, monkeypatch):
    forward = Qwen3Vit.forward
    monkeypatch.setattr(Qwen3Vit, "forward", lambda tower, graph: forward(replace(tower, deepstack=(1, 2)), graph))
    assert_found(verify("qwen3-vl"), "DeepStack rows", "other blocks")


def test_damaged_deepstack_merger(verify, edited_pair):
    pair = edited_pair("qwen3-vl", tensors={"v.deepstack.2.fc1.weight": np.flipud})
    assert_found(verify("qwen3-vl", pair=pair), "DeepStack rows", "v.deepstack.2.fc1.weight")


@pytest.mark.parametrize(("after_prompt", "stage"), [(False, "first logits"), (True, "answer")])
def test_slots_for_positions(verify, monkeypatch, after_prompt, stage):
    positions = PreparedPrompt.positions

    def wrong(prompt, start, count):
        return positions(prompt, start, count) if after_prompt and start < len(prompt.ids) else start

    monkeypatch.setattr(PreparedPrompt, "positions", wrong)
    assert_found(verify("qwen3-vl"), stage, "positions")


@pytest.mark.parametrize("lost", [{"whole_pictures": False}, {"window": 20}])
def test_wrong_mask(verify, monkeypatch, lost):
    visible = Step.visible
    monkeypatch.setattr(Step, "visible", lambda step, mask: visible(step, replace(mask, **lost)))
    assert_found(verify("gemma-3"), "first logits", "what each row sees")


def test_pooling_other_patches(verify, monkeypatch):
    blocks = Grid.blocks
    monkeypatch.setattr(Grid, "blocks", lambda grid, side: np.sort(blocks(grid, side), axis=None).reshape(-1, side**2))
    assert_found(verify("gemma-3"), "projected rows", "merged in another order")
