import re
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import tiny
from server.harness import CHAT, bits, body, eventually, expected, httpx, parts, post_and_wait, serving, uncached

from visum.cli import main

VISUM = [sys.executable, "-c", "import sys, visum.cli; sys.exit(visum.cli.main())"]


@contextmanager
def command(*flags, program=VISUM, quiet=True):
    words = [*program, "serve", "-m", tiny.checkpoint("smolvlm"), "--port", "0", "-t", "1", "--precision", "exact"]
    with subprocess.Popen(
        [*words, "--backend", "cpu", *["-q"] * quiet, *flags], stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+", process.stderr.readline())[0]
            with httpx.Client(base_url=url, trust_env=False, timeout=120) as client:
                yield process, client
        finally:
            process.kill()


def test_flags_reach_the_server_and_sigterm_lets_an_answer_finish():
    with command("-a", "reader", "--api-key", "a,b", "--cors-origins", "HTTPS://App.test:443/") as (process, client):
        assert client.get("/props").status_code == 401
        client.headers.update({"X-Api-Key": "b", "Origin": "https://app.test"})
        response = client.post(CHAT, json=body())
        assert (bits(response), response.json()["model"]) == (expected("Hello"), "reader")
        with client.stream("POST", CHAT, json=body(stream=True, max_tokens=1000, ignore_eos=True)) as response:
            process.terminate()
            assert response.read().count(b'"top_logprobs"') == 1000
        assert (process.wait(120), process.stderr.read()) == (0, "")


@pytest.mark.parametrize(("ending", "status"), [(signal.SIGTERM, 0), (signal.SIGINT, 130)])
def test_a_signal_waits_for_no_upload_and_no_work_whose_client_has_left(ending, status):
    stuck = "import time, visum.media.pages as pages; pages.Document.render = lambda *_: time.sleep(1000)"
    program = [*VISUM[:2], f"{stuck}; {VISUM[2]}"]
    with command("--shutdown-timeout", "1000", program=program) as (process, client):
        with post_and_wait(client, body(parts([tiny.picture(50, 50)]))):
            eventually(lambda: "visum_requests_running 1.0" in client.get("/metrics").text)
        with post_and_wait(client, {}, length=100):
            client.get("/health")
            process.send_signal(ending)
            assert (process.wait(60), process.stderr.read()) == (status, "")


def test_added_models_join_that_of_m_and_are_logged():
    flags = ["-a", "first", "--add-model", f"second={tiny.checkpoint('lfm2-vl')}", "--idle-timeout", "0"]
    with command(*flags, quiet=False) as (process, client):
        assert "load at their first use" in process.stderr.readline()
        for name, fields, family in (("first", {}, "smolvlm"), ("second", {"model": "second"}, "lfm2-vl")):
            assert bits(client.post(CHAT, json=body(**fields))) == expected("Hello", family)
            lines = "".join(process.stderr.readline() for _ in range(3))
            assert re.fullmatch(rf"\S+ loaded {name} .*\n.* 200 model={name} .*\n\S+ unloaded {name} .*idle\n", lines)
        process.terminate()
        assert (process.wait(120), process.stderr.read()) == (0, "")


def test_ctrl_c_ends_it_quietly():
    request = body(stream=True, max_tokens=-1, ignore_eos=True)
    with command() as (process, client), client.stream("POST", CHAT, json=request):
        process.send_signal(signal.SIGINT)
        assert (process.wait(120), process.stderr.read()) == (130, "")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--api-key", ""], "API key is empty"),
        (["--cors-origins", "app.test"], "not an origin"),
        (["--media-path", "/no/such/folder"], "not a folder"),
        (["--decode", "hybrid"], "no hybrid decoding"),
        (["--port", "70000"], "cannot listen"),
    ],
)
def test_bad_flags(flags, cause, capsys):
    assert main(["serve", "-m", str(tiny.checkpoint("smolvlm")), "--port", "0", "-t", "1", *flags]) == 1
    assert cause in capsys.readouterr().err


def test_a_port_in_use_and_a_missing_extra(capsys, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        words = ["serve", "-m", str(tiny.checkpoint("smolvlm")), "--port", str(taken.getsockname()[1])]
        assert main(words) == 1 and "Address already in use" in capsys.readouterr().err
        monkeypatch.setitem(sys.modules, "uvicorn", None)
        assert main(words) == 1 and "[serve]" in capsys.readouterr().err


def test_a_short_soak():
    script = Path(__file__).parents[2] / "benchmarks" / "soak.py"
    words = [sys.executable, script, "-m", tiny.checkpoint("lfm2-vl"), "--requests", "100", "--growth-mb", "100"]
    result = subprocess.run([*words, "--no-costly"], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr


def test_schemathesis_finds_no_fault(tmp_path):
    pytest.importorskip("schemathesis")
    with serving(uncached(), defaults={"max_tokens": 4}) as server:
        words = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json", "--seed", "1"]
        checks = "not_a_server_error,response_schema_conformance,content_type_conformance,status_code_conformance"
        words += ["--checks", checks, "--phases", "fuzzing", "--max-examples", "10"]
        result = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
