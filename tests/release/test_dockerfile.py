"""What can be checked of the Dockerfile with no Docker."""

import json
import re
import subprocess
import sys
import threading
import tomllib
from pathlib import Path

from visum.cli import build_parser

ROOT = Path(__file__).parents[2]
TEXT = (ROOT / "Dockerfile").read_text(encoding="utf-8").replace("\\\n", "")


def command(instruction):
    return json.loads(re.search(rf"^{instruction} .*?(\[.*)", TEXT, re.MULTILINE)[1])


def test_it_copies_what_the_build_reads_and_installs_extras_that_exist():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    project, sources = (
        settings["project"],
        {"pyproject.toml", "src", settings["tool"]["scikit-build"]["cmake"]["source-dir"]},
    )
    copied = {name for line in re.findall(r"^COPY (?!--)(.*) ", TEXT, re.MULTILINE) for name in line.split()}
    let_in = set(re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(encoding="utf-8"), re.MULTILINE))
    assert copied == let_in == {*sources, project["readme"], *project["license-files"]}
    assert set(re.search(r"EXTRAS=(.*)", TEXT)[1].split(",")) <= project["optional-dependencies"].keys()


def test_the_health_check_follows_the_server_of_the_entry_point():
    from server.harness import eventually, serving, uncached

    arguments, loaded = build_parser("serve").parse_args(command("ENTRYPOINT")[1:]), threading.Event()
    assert (arguments.host, f"EXPOSE {arguments.port}\n" in TEXT) == ("0.0.0.0", True)
    with serving(uncached(), loaded=loaded, api_keys=("key",)) as server:
        check = [word.replace(str(arguments.port), str(server.base_url.port)) for word in command("HEALTHCHECK")[1:]]
        assert subprocess.run([sys.executable, *check], check=False).returncode == 1
        loaded.set()
        eventually(lambda: server.get("/health").is_success)
        assert subprocess.run([sys.executable, *check], check=False).returncode == 0
