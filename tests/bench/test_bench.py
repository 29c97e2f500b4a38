"""Counts are worked out by hand from the tiny SmolVLM's shapes, and no test depends on how long anything takes."""

import json
import sys
from itertools import pairwise

import pytest
import tiny
from PIL import Image

import visum
from visum.api.model import runners
from visum.bench import stages
from visum.bench.projection import project
from visum.bench.work import Cost, Profile
from visum.cli import main
from visum.ops.backend import complete
from visum.ops.span import Span

# Tower: 2 blocks, width 32, MLP 40, views of 64 patches of 8x8x3, merged 2x2.
# Decoder: 2 blocks, width 64, MLP 96, 4 heads and 2 KV heads of 16, 384 tokens.
TOWER_WEIGHTS = 192 * 32 + 2 * (4 * 32 * 32 + 2 * 32 * 40)
PROJECTOR_WEIGHTS = 128 * 64
BLOCK_WEIGHTS = 2 * (64 * (64 + 32 + 32) + 64 * 64 + 3 * 64 * 96)
HEAD_WEIGHTS = 64 * 384

LLAMA = """#!{python}
import json, sys
with open(sys.argv[0] + ".calls", "a") as calls:
    print(json.dumps(sys.argv[1:]), file=calls)
{action}
"""
RATES = 'print(json.dumps([{"avg_ts": 20.0}, {"avg_ts": 25.0}]))'


@pytest.fixture(scope="module")
def measured():
    model = visum.load(*tiny.gguf_pair("smolvlm"), precision="exact", backend="cpu", threads=1, cache_mb=0)
    return model, stages.measure(model, tiny.picture(50, 40), 1, None)


@pytest.fixture
def picture(tmp_path):
    Image.fromarray(tiny.picture(50, 40)).save(path := tmp_path / "picture.png")
    return path


def bench(*more):
    text, projector = tiny.gguf_pair("smolvlm")
    return main(["bench", *map(str, ["-m", text, "--mmproj", projector, "-t", 1, "--rounds", 1, *more])])


def mock_llama(folder, cli="", bench=RATES):
    for name, action in ("llama-mtmd-cli", cli), ("llama-bench", bench):
        (folder / name).write_text(LLAMA.format(python=sys.executable, action=action))
        (folder / name).chmod(0o755)
    return folder


def flags_of_calls(program):
    calls = map(json.loads, program.with_suffix(".calls").read_text().splitlines())
    return [dict(pairwise(call)) for call in calls]


def test_the_encoders_operations(measured):
    _, report = measured
    views = report["image_tokens"] // 16
    attention = 2 * 4 * 32 * 64**2
    assert report["profiles"]["encode"].total(1).operations == {
        "float32": views * (2 * 64 * TOWER_WEIGHTS + attention + 2 * 16 * PROJECTOR_WEIGHTS)
    }


def test_a_prompts_attention_is_causal_and_its_head_runs_once(measured):
    _, report = measured
    costs, rows = report["profiles"]["prefill"].costs, report["prompt_tokens"]
    assert costs["CachedAttention"].operations == {"float32": 2 * 4 * 64 * rows * (rows + 1) // 2}
    assert costs["Linear F32 64 to 384"].operations == {"float32": 2 * HEAD_WEIGHTS}


def test_decoding_reads_every_weight_and_the_cache_once_a_token(measured):
    model, report = measured
    depth = len(model.ask(stages.FILLER, max_tokens=1).prompt_ids)
    positions = sum(range(depth + 1, depth + 129))
    total = report["profiles"]["decode"].total(1)
    assert total.operations == {"float32": 128 * 2 * (BLOCK_WEIGHTS + HEAD_WEIGHTS) + 2 * 4 * 64 * positions}
    assert total.bytes == 4 * (128 * (BLOCK_WEIGHTS + HEAD_WEIGHTS) + 2 * 2 * 32 * positions)


@pytest.mark.parametrize(
    ("read", "rates"),
    [
        (1e9, {"rate": 25, "unit": "Gop/s", "share_of_ceiling": (0.1 + 0.1) / 2}),
        (8e9, {"rate": 4, "unit": "GB/s", "share_of_ceiling": 0.8 / 2}),
    ],
)
def test_the_slower_of_arithmetic_and_memory_is_the_bound(read, rates):
    cost = Cost(2.0, {"float32": 10e9, "int8": 40e9}, read)
    assert cost.rates({"float32": 100e9, "int8": 400e9, "memory": 10e9}) == pytest.approx({"ms": 2000} | rates)


def test_the_projection_is_amdahls_law_with_whole_tasks():
    """On two threads: 1 s outside any phase, 1 s in a lone task, 16 tasks of 1 s, and 3 tasks of 2 s."""
    assert project([(1, 1), (8, 16), (4, 3)], 14, 2) == {
        "tasks": 19,
        "barriers": 2,
        "serial_share": 2 / 24,
        "speed_up": {"8": 24 / 6, "16": 24 / 5, "64": 24 / 5},
    }


def test_decoding_splits_the_keys_for_many_threads(measured):
    """At 256 positions, each of 2 blocks has 2 KV heads of 3 chunks. One thread would make one task of each head."""
    model, counts = measured[0], {}
    decoder = runners(model)[1]
    state = decoder.new_state()
    complete(decoder.step([Span(state, [1] * 256)]))
    for threads in (0, 64):
        decoder.executable.profiler = profile = Profile(decoder.executable, threads)
        complete(decoder.step([Span(state, [1], wanted=0)]))
        counts[threads] = [tasks for _, tasks in profile.phases]
    decoder.executable.profiler = None
    assert counts[64].count(6) == counts[0].count(6) + 2 and len(counts[64]) == len(counts[0]) + 2


def test_the_table_has_the_stages_and_the_ops(picture, capsys):
    assert bench("--image", picture, "--profile", "--backend", "cpu") == 0
    lines = capsys.readouterr().out.splitlines()
    stage_rows = [line.split()[0] for line in lines[2:] if line.startswith(" ") and line[1] != " "]
    assert stage_rows == ["load", "preprocess", "encode", "prefill", "decode", "Stage", "encode", "prefill", "decode"]
    assert any(line.startswith("A projection, not a measurement") for line in lines)
    assert sum("Linear F32 64 to 384" in line for line in lines) == 2


def test_numpy_on_a_pdfs_first_page_says_that_it_has_no_profile(tmp_path, capsys):
    first, second = (Image.fromarray(tiny.picture(*size)) for size in [(200, 20), (50, 50)])
    first.save(scan := tmp_path / "scan.pdf", save_all=True, append_images=[second])
    assert bench("--image", scan, "--backend", "numpy", "--profile", "--json") == 0
    output, errors = capsys.readouterr()
    report = json.loads(output)
    model = visum.load(*tiny.gguf_pair("smolvlm"), threads=1)
    answer = model.ask(stages.QUESTION, next(iter(visum.read_pages(scan))), max_tokens=1)
    assert (report["image_tokens"], report["prompt_tokens"]) == (answer.image_tokens, len(answer.prompt_ids))
    assert report["tokens_per_second"] == pytest.approx(128_000 / report["stages"]["decode"]["ms"])
    assert "ceilings" not in report and "--backend cpu" in errors


def test_a_context_that_cuts_the_decoding_short_gives_no_rate(measured, picture, capsys):
    needed = len(measured[0].ask(stages.FILLER, max_tokens=1).prompt_ids) + 129
    assert bench("--image", picture, "--image-max-tokens", 16, "-c", needed - 20) == 1
    output, errors = capsys.readouterr()
    assert not output and f"a context of {needed}." in errors


@pytest.mark.skipif(sys.platform == "win32", reason="a race needs wait4")
class TestRace:
    def test_both_sides_get_the_same_work_and_the_peers_best_counts(self, tmp_path, picture, capsys):
        assert bench("--image", picture, "--llama", mock_llama(tmp_path), "-c", 2000, "--json") == 0
        race = json.loads(capsys.readouterr().out)["race"]
        ours, theirs = race["visum"], race["llama_cpp"]
        assert theirs["tokens_per_second"] == 25
        assert race["decode_ratio"] == pytest.approx(ours["tokens_per_second"] / 25)
        assert race["first_token_ratio"] == pytest.approx(theirs["first_token_s"] / ours["first_token_s"])

        text, projector = map(str, tiny.gguf_pair("smolvlm"))
        same = {"-m": text, "--mmproj": projector, "--image": str(picture), "-t": "1", "-c": "2000", "-n": "1"}
        calls = flags_of_calls(tmp_path / "llama-mtmd-cli")
        assert [call["-fa"] for call in calls] == ["on", "off"]
        assert all(call.items() >= same.items() for call in calls)
        (call,) = flags_of_calls(tmp_path / "llama-bench")
        assert call.items() >= {"-m": text, "-t": "1", "-n": "128", "-d": "256"}.items()

    def test_a_named_template_goes_to_the_peer_without_jinja(self, tmp_path, picture, capsys, monkeypatch):
        monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
        assert bench("--image", picture, "--llama", mock_llama(tmp_path), "--chat-template", "chatml") == 0
        calls = flags_of_calls(tmp_path / "llama-mtmd-cli")
        assert [(call["--chat-template"], "--jinja" in call) for call in calls] == [("chatml", False)] * 2
        assert "round 1 of 1" in capsys.readouterr().err

    @pytest.mark.parametrize(
        ("actions", "message"),
        [
            ({"cli": "sys.exit('unknown projector')"}, "status 1. Its log ends with:\nunknown projector"),
            ({"bench": "print('| model | t/s |')"}, "llama-bench printed no avg_ts"),
        ],
    )
    def test_a_failing_peer_is_named(self, actions, message, tmp_path, picture, capsys):
        assert bench("--image", picture, "--llama", mock_llama(tmp_path, **actions)) == 1
        assert message in capsys.readouterr().err

    def test_a_build_for_another_machine_is_named(self, tmp_path, picture, capsys):
        (mock_llama(tmp_path) / "llama-mtmd-cli").write_bytes(b"\0not a program")
        assert bench("--image", picture, "--llama", tmp_path) == 1
        assert "llama-mtmd-cli cannot start" in capsys.readouterr().err

    @pytest.mark.parametrize(
        ("more", "message"),
        [
            (["--rounds", 0], "--rounds must be"),
            (["--image-max-tokens", 0], "--image-max-tokens must be"),
            (["--image-max-tokens", 16], "Leave out --image-max-tokens"),
            (["-c", 300], "needs a context of"),
            (["--llama", "nowhere"], "nowhere must hold llama-mtmd-cli"),
            (["--image", "scan.pdf"], "scan.pdf is a PDF file"),
            (["--image", "photo.webp"], "Race on a PNG or JPEG"),
            (["--image", "a,b.png"], "a path with no comma"),
        ],
    )
    def test_an_unfair_race_does_not_start(self, more, message, tmp_path, picture, capsys, monkeypatch):
        monkeypatch.chdir(tmp_path)
        for name in "scan.pdf", "photo.webp", "a,b.png":
            Image.fromarray(tiny.picture(50, 40)).save(name)
        assert bench("--image", picture, "--llama", mock_llama(tmp_path), *more) == 1
        assert message in capsys.readouterr().err
        assert not list(tmp_path.glob("*.calls"))
