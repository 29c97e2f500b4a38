import hashlib
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import tokenizers
from PIL import Image

import visum
from visum.media import images, pages

ENDLESS = "-p", "Hi", "-l", "70+1000", "-n", "1000000", "-c", "8192"


def same(printed, answer):
    return all(printed[key] == getattr(answer, key) for key in ("text", "prompt_ids", "output_ids", "logprobs"))


def test_json_has_the_references_answer_under_the_fixed_keys(answers):
    case = next(case for case in tiny.cases("smolvlm") if case.image_tokens)
    words, prompt = [], ""
    for number, part in enumerate(case.prompt):
        if not isinstance(part, str):
            Image.fromarray(part).save(f"{number}.png")
            words += ["--image", f"{number}.png"]
        prompt += part if isinstance(part, str) else "<__media__>"
    [got] = answers(
        "-m", tiny.checkpoint("smolvlm"), *words, "-p", prompt, "-n", len(case.output_ids), "--precision", "exact"
    )
    keys = "text finish_reason prompt_ids image_tokens output_ids logprobs forward_passes backend timings"
    assert list(got) == [*keys.split(), "reasoning", "confidence"]
    assert list(got["timings"]) == ["load_ms", "preprocess_ms", "encode_ms", "prefill_ms", "decode_ms"]
    assert (got["prompt_ids"], got["output_ids"]) == (case.prompt_ids, case.output_ids)
    assert got["logprobs"] == pytest.approx(case.logprobs, abs=2e-4)


def test_special_keeps_the_control_tokens_and_changes_no_id(answers):
    words = "-p", "Hi", "--grammar", 'root ::= "7"'
    [plain], [special] = answers(*words), answers(*words, "--special")
    assert (plain["text"], special["text"]) == ("7", "7<|im_end|>")
    assert special["output_ids"] == plain["output_ids"]


def test_where_pictures_go(answers, model, pictures):
    a, b = pictures
    for words, parts, options in [
        (["-p", "x"], ["x"], {}),
        (["-p", "", "--image", "a.png"], [a], {}),
        (["-p", "x", "--image", "a.png,b.png", "-sys", "s"], [a, b, "x"], {"system": "s"}),
        (["-p", "x<__media__>y<__media__>", "--image", "b.png", "--image", "a.png"], ["x", b, "y", a], {}),
        (["-p", "x<image>y<image>", "--image", "a.png,b.png"], ["x", a, "y", b], {"raw": True}),
        (["-p", "x<__media__><|im_end|>", "--raw", "--image", "a.png"], ["x", a, "<|im_end|>"], {"raw": True}),
    ]:
        [got] = answers(*words)
        assert same(got, model.ask(parts, max_tokens=3, **options)), words


def test_one_image_marker_gives_one_answer_per_picture(answers, model, pictures):
    for got, picture in zip(answers("-p", "x<image>y", "--image", "a.png", "--image", "b.png"), pictures, strict=True):
        assert same(got, model.ask(["x", picture, "y"], raw=True, max_tokens=3))


@pytest.mark.parametrize("name", ["Scan, März.PDF", "scan.tiff"])
def test_chosen_pages_become_the_pictures(answers, model, pictures, name):
    a, b = map(Image.fromarray, pictures)
    a.save(name, save_all=True, append_images=[b, a.rotate(180)])
    chosen = list(visum.read_pages(name, pages="2-", dpi=100))
    [got] = answers(
        "-p", "x<__media__>y<__media__>", "--image", name, "--image", "a.png", "--pages", "2-", "--dpi", 100
    )
    assert same(got, model.ask(["x", *chosen, "y", pictures[0]], max_tokens=3))


def test_a_picture_is_decoded_once(answers, monkeypatch):
    decoded, read_stream = [], images.read_stream
    for module in (images, pages):
        monkeypatch.setattr(module, "read_stream", lambda file, name: decoded.append(name) or read_stream(file, name))
    answers("-p", "x", "--image", "a.png,b.png")
    assert decoded == ["a.png", "b.png"]


def test_ollamas_blobs_with_a_raw_prompt(answers, monkeypatch, pictures):
    manifest = Path("store/manifests/registry.ollama.ai/someone/nanollava/latest")
    manifest.parent.mkdir(parents=True)
    Path("store/blobs").mkdir()
    layers, blobs = [], []
    for kind, file in zip(("model", "projector"), tiny.gguf_pair("nanollava"), strict=True):
        digest = hashlib.sha256(file.read_bytes()).hexdigest()
        blobs.append(shutil.copy(file, f"store/blobs/sha256-{digest}"))
        layers.append({"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"})
    manifest.write_text(json.dumps({"layers": layers}))
    monkeypatch.setenv("OLLAMA_MODELS", "store")

    before, after = "<|im_start|>user", "\nCan you describe this image?<|im_end|>\n<|im_start|>assistant"
    words = "--image", "a.png", "-p", f"{before}<image>{after}".replace("\n", r"\n"), "--temp", 0
    [named], [direct] = (
        answers("-m", "ollama:someone/nanollava", *words),
        answers("-m", blobs[0], "-mm", blobs[1], *words),
    )
    reference = tokenizers.Tokenizer.from_str(visum.load(tiny.checkpoint("nanollava"))._family.tokenizer.to_json())
    head, tail = reference.encode(before).ids, reference.encode(after).ids
    assert direct["prompt_ids"] == head + [direct["prompt_ids"][len(head)]] * 729 + tail
    assert named["logprobs"] == direct["logprobs"]


def test_locate_anything_as_llama_cpps_users_type_it(command, answers):
    text, mmproj = tiny.gguf_pair("locate-anything")
    words = "-m", text, "--mmproj", mmproj, "--image", "a.png", "-n", 3
    done = command("run", *words, "--json", "--chat-template", "chatml", "-p", "<image 1><__media__>Locate: dog.")
    assert json.loads(done.out)["prompt_ids"] == answers(*words, "-p", "Locate: dog.")[0]["prompt_ids"]
    assert done.err.startswith("visum: warning: ")
    assert (done.err.count("\n"), "commercial" in done.err) == (1, True)


def test_a_schema_shapes_the_answer(answers):
    schema = {"type": "object", "properties": {"n": {"const": 7}}, "required": ["n"], "additionalProperties": False}
    assert json.loads(answers("-p", "x", "-n", 40, "-j", json.dumps(schema))[0]["text"]) == {"n": 7}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--image a.png,gone.png", "gone.png does not exist"),
        ("--image cut.png", "cut.png"),
        ("--image ''", "--image is empty"),
        ("--image a.png --pages 3-1", "runs backwards"),
        ("--image a.png --dpi 0", "dpi is 0"),
        ("--image " + "a.png," * 257, "limit of 256"),
        ("--image a.png -p '<__media__><__media__>'", "2 <__media__> for 1 --image"),
        ("-p '<image>'", "1 <image> for 0 --image"),
        ("--raw -sys s", "-sys needs the chat template"),
        ("-p ''", "the prompt is empty"),
        (r"-p 'caf\xe9'", r'"caf\xe9" is not UTF-8'),
        ("-f gone.txt", "gone.txt cannot be read"),
        ("-f a.png", "a.png is not UTF-8"),
        ("--top-p 95", "top_p must be a number from 0 to 1"),
        ("-j schema.json", "name a file with -jf"),
        ("-j []", "not a JSON object"),
        ("""-j '{"type": "colour"}'""", "cannot be used"),
        ("--grammar 'root ::= missing'", "cannot be used"),
    ],
    ids=lambda value: value[:30],
)
def test_bad_input_is_refused_before_the_model_is_looked_for(command, line, message):
    Path("cut.png").write_bytes(Path("a.png").read_bytes()[:2000])
    done = command("run", "-m", "missing.gguf", "-p", "x", *shlex.split(line))
    assert (done.status, done.out, done.err.count("\n")) == (1, "", 1)
    assert message in done.err


def test_no_prompt_outside_a_terminal_is_bad_usage(command):
    done = command("run", "-m", "missing.gguf", "--image", "a.png")
    assert (done.status, "there is no prompt" in done.err) == (2, True)


def test_plain_text_drops_only_the_leading_space(command, answers):
    words = "-p", "x", "--grammar", r'root ::= "  a\x1b b"', "-n", 20
    done = command("run", "-m", tiny.checkpoint("lfm2-vl"), *words)
    assert (done.out, done.err) == (" a\x1b b\n", "")
    assert answers(*words)[0]["text"] == "  a\x1b b"


@pytest.mark.parametrize(("words", "warning"), [("-c 40", "filled the context of 40"), ("-c 400", "fell into a loop")])
def test_endings_that_nobody_chose_are_explained(command, words, warning):
    done = command("run", "-m", tiny.checkpoint("lfm2-vl"), "-p", "x", "-l", "70+1000", *words.split())
    assert (done.status, done.err.count("\n"), warning in done.err) == (0, 1, True)


def test_out_of_memory_is_one_message(command, monkeypatch):
    def exhaust(**_):
        raise MemoryError

    monkeypatch.setattr(visum, "load", exhaust)
    done = command("run", "-m", "M", "-p", "x")
    assert (done.status, done.err.startswith("visum: out of memory."), done.err.count("\n")) == (1, True, 1)


def test_a_plain_run_imports_nothing_heavy(process):
    python, *words = process("run", "--image", "a.png", "-p", "x", "-n", "1")
    log = subprocess.run([python, "-X", "importtime", *words], capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in log.splitlines()}
    heavy = {
        "rich",
        "gguf",
        "huggingface_hub",
        "llguidance",
        "pypdfium2",
        "pillow_heif",
        "shtab",
        "readline",
        "fastapi",
    }
    assert imported & {"numpy", *heavy} == {"numpy"}


@pytest.mark.parametrize(
    ("environment", "output"),
    [({"PYTHONIOENCODING": "latin-1"}, b"\xe9\\u20ac\n"), ({"LC_ALL": "C", "PYTHONUTF8": "0"}, "é€\n".encode())],
)
def test_an_output_encoding_that_lacks_a_character(process, environment, output):
    words = process("run", "-p", "x", "--grammar", 'root ::= "é€"')
    done = subprocess.run(words, capture_output=True, env=os.environ | environment, check=True)
    assert done.stdout == output


def test_a_closed_pipe_ends_the_run_quietly(process):
    with subprocess.Popen(process("run", *ENDLESS), stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        child.stdout.close()
        assert (child.stderr.read(), child.wait()) == (b"", 141)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_disk_is_one_message(process):
    with Path("/dev/full").open("w") as full:
        done = subprocess.run(process("run", "-p", "x", "-n", "2"), stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (1, "visum: No space left on device.\n")


def test_ctrl_c_while_writing(process):
    with subprocess.Popen(process("run", *ENDLESS), stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        child.stdout.read(1)
        child.send_signal(signal.SIGINT)
        assert (child.communicate()[1], child.returncode) == (b"", 130)


def test_ctrl_c_does_not_wait_for_a_downloads_threads():
    script = """
import concurrent.futures, sys, threading, visum, visum.cli
def load(**settings):
    with concurrent.futures.ThreadPoolExecutor() as pool:
        download = pool.submit(threading.Event().wait)
        print(flush=True)
        download.result()
visum.load = load
sys.exit(visum.cli.main(["run", "-m", "M", "-p", "x"]))
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as child:
        try:
            child.stdout.read(1)
            child.send_signal(signal.SIGINT)
            assert child.wait(60) == 130
        finally:
            child.kill()


def test_a_terminal_shows_control_characters_and_does_not_obey_them(terminal):
    child = terminal("run", "-p", "x", "--grammar", r'root ::= "a\x1b]0;b\x07\r\x9bc\td"')
    assert child.read().endswith("a\\x1b]0;b\\x07\\x9bc\td\r\n")


def test_an_overlong_prompt_is_refused_before_it_is_all_tokenised(command):
    Path("long.txt").write_text("日本" * 1_995_000, encoding="utf-8")
    done = command("run", "-m", tiny.checkpoint("lfm2-vl"), "-f", "long.txt", "-c", 4096)
    assert done.status == 1
    assert 4096 < int(done.err.partition("needs at least ")[2].split()[0]) < 100_000
