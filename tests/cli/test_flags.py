import math
import os
import shlex
from pathlib import Path

import pytest

from visum.cli import build_parser, flags
from visum.cli.pictures import file_names


def parse(line):
    return build_parser("run").parse_args(["run", *shlex.split(line)])


def understood(line):
    arguments = parse(f"-m M {line}")
    return flags.load_settings(arguments), flags.generation_options(arguments), flags.read_prompt(arguments)


@pytest.mark.parametrize(
    "line",
    [
        "-n -1 -t -1 -s -1 -c 0 --image-max-tokens -1 --image-min-tokens -1",
        "--predict -2 --threads 0 --seed 4294967295",
        "-ngl 99 -b 2048 -ub 512 -fa on --jinja --no-warmup --no-mmproj-offload",
        "-fa -ngl -1 --n_gpu_layers=all -mg 0 -sm none -ts 1,1 -ctk q8_0 --mlock -np 1 --flash-attn",
        "--mirostat 0 --typical 1.0 --dry-multiplier 0.0 --xtc-probability 0 --top-n-sigma -1",
    ],
)
def test_automatic_values_and_tuning_flags_change_nothing(line):
    assert understood(f"{line} -p x") == understood("-p x")


def test_every_generation_flag():
    line = (
        "--n_predict 0 --temperature .5 --top_k 4 --top-p=0.9 --min-p 0.1 --repeat_penalty 1.1 --repeat-last-n -1 "
        r"--presence-penalty -1e-1 --frequency-penalty 2 -s 0 -l 5+1.5 -l 6-inf --stop '\n' --stop --- "
        "--ignore-eos -sp --image-max-tokens 64 --decode slow"
    ).replace("--stop --- ", "--stop --- ")
    assert understood(line)[1] == {
        "max_tokens": 0,
        "temperature": 0.5,
        "top_k": 4,
        "top_p": 0.9,
        "min_p": 0.1,
        "repeat_penalty": 1.1,
        "repeat_last_n": -1,
        "presence_penalty": -0.1,
        "frequency_penalty": 2,
        "seed": 0,
        "logit_bias": {5: 1.5, 6: -math.inf},
        "stop": ("\n", "---"),
        "ignore_eos": True,
        "special": True,
        "image_max_tokens": 64,
        "decode": "slow",
    }


def test_model_flags_and_the_last_of_a_repeated_one():
    line = "-hf u/r:Q8_0 -mm P -t4 --ctx_size 99 --backend cpu --backend torch -dev CUDA1 --chat-template vicuna"
    assert flags.load_settings(parse(line)) == {
        "model": "hf:u/r:Q8_0",
        "mmproj": "P",
        "threads": 4,
        "context": 99,
        "precision": "fast",
        "backend": "torch",
        "device": "cuda:1",
        "chat_template": "vicuna",
    }


def test_hub_flags_reach_the_hub_library(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    parse("-m M --offline -hft made-up")
    assert os.environ == {"HF_HUB_OFFLINE": "1", "HF_TOKEN": "made-up"}


@pytest.mark.parametrize(
    "line",
    [
        "--mirostat 2",
        "--control-vector x",
        "--image-min-tokens 1024",
        "--audio x",
        "-mu x",
        "--tempp 1",
        "-sy x",
        "-ngl",
        "-l 5",
    ],
)
def test_a_flag_that_cannot_be_honoured_is_named(command, line):
    done = command("run", "-m", "M", "-p", "x", *line.split())
    assert (done.status, done.err.count("\n")) == (2, 1)
    assert line.split()[0] in done.err


def test_a_forgotten_value_does_not_swallow_the_next_flag(command):
    assert "-p/--prompt: expected one argument" in command("run", "-m", "M", "-p", "--json").err


@pytest.mark.parametrize(
    ("line", "prompt"),
    [
        (r"""-p 'a\nb\t\"\\n\xc3\xa9'""", 'a\nb\t"\\né'),
        (r"-p '\d \xZ C:\Users' ", r"\d \xZ C:\Users"),
        (r"-p 'a\nb' --no-escape", r"a\nb"),
        ("-p -OCR", "-OCR"),
        ("-p '--top_k=1 means?'", "--top_k=1 means?"),
        ("-p '- a\n- b'", "- a\n- b"),
        ("-p ''", ""),
        ("--prompt=", ""),
        ("-f missing -p last", "last"),
    ],
)
def test_prompts(line, prompt):
    assert understood(line)[2] == (prompt, None)


@pytest.mark.parametrize(("mark", "newline"), [("", "\n"), ("\ufeff", "\r\n")])
def test_files_as_editors_save_them(mark, newline):
    for name, text in {"p": "é\nb\\tc\n", "s": "{\n}\n", "g": 'root ::= a\na ::= "é"\n'}.items():
        Path(name).write_text(mark + text, encoding="utf-8", newline=newline)
    assert understood("-f p -sysf p -jf s")[1:] == ({"schema": {}}, ("é\nb\tc", "é\nb\\tc"))
    assert understood("--grammar-file g")[1] == {"grammar": 'root ::= a\na ::= "é"'}


@pytest.mark.parametrize(
    ("typed", "names"),
    [
        ("a.png,b.png", ["a.png", "b.png"]),
        ("a.png, b.png,", ["a.png", "b.png"]),
        ("b.png,a.png", ["b.png,a.png"]),
        ("a.png,Scan, März.png,b.png", ["a.png", "Scan, März.png", "b.png"]),
        ("Scan, März.png,Scan, März.png", ["Scan, März.png"] * 2),
        ("a.png,missing.png", ["a.png", "missing.png"]),
        ("Scan, April.png", ["Scan, April.png"]),
    ],
)
def test_comma_lists(typed, names):
    Path("b.png,a.png").touch()
    Path("Scan, März.png").touch()
    assert list(file_names([typed])) == names


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run -m M --image a.png b.png -p x", "'b.png' belongs to no flag. Write --image before each"),
        ("run -m M -p What is it", "'is' belongs to no flag. Put straight quotes"),
        ("run -m M -p x \N{EM DASH}temp 0", "plain hyphens"),
        (r"run -m M \  -p x", "the space after the backslash"),
        ("run -m M -ngl -p x", "-ngl: expected one argument"),
        ("run -m M -p x -r User:", "-r is not supported. Use --stop."),
        ("run -m M -p x -no-cnv", "Use --raw"),
        ("convert M --mmproj a.png", "'a.png' belongs to no flag. Put"),
        ("-m M -p x", "`visum run -m ...`"),
    ],
)
def test_slips_of_typing_get_one_line_with_the_remedy(command, line, message):
    done = command(*shlex.split(line))
    assert (done.status, done.err.count("\n")) == (2, 1)
    assert message in done.err


def test_a_list_of_words_goes_on_after_a_flag():
    words = shlex.split("locate cat -m M 'red car' --image a.png --json dog")
    assert build_parser("locate").parse_args(words).phrases == ["cat", "red car", "dog"]


def test_help_as_a_word(command):
    assert command("help") == command("--help")
    assert command("help", "run") == command("run", "--help")


def test_other_spellings_of_llama_cpp():
    assert understood("-st -dev MTL0 -p a<__image__>b") == understood("--device mps -p a<__media__>b")
