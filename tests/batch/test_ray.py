import importlib.util
import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import tiny
from batch.jobs import PATIENCE, count_lines, read, save_document, save_pictures, start, wait_for_lines, words

import visum
from visum.batch.cluster import Actors, plan_actors
from visum.cli import main

needs_ray = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the ray extra")

PIPELINE = """
import json, sys
from visum.batch import Answerer
import ray

ray.init(sys.argv[1])
settings = {"model": sys.argv[2], "prompt": "Describe.", "max_tokens": 6, "load": {"precision": "exact"}}
rows = ray.data.from_items([{"path": path} for path in sys.argv[3:]]).map_batches(
    Answerer, fn_constructor_kwargs=settings, compute=ray.data.ActorPoolStrategy(size=1), batch_size=1, num_cpus=1
)
json.dump(rows.take_all(), open("rows.json", "w"))
"""


@pytest.fixture
def environment():
    """Keeps Ray on the loopback, and its files out of the user's folders. Its sockets need short paths."""
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder:
        yield os.environ | {
            "HOME": folder,
            "RAY_TMPDIR": folder,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_raylet_start_wait_time_s": str(PATIENCE),
        }


@pytest.fixture
def cluster(environment):
    script = Path(__file__).with_name("ray_cluster.py")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, script], env=environment, **pipes) as process:
        process.address = process.stdout.readline().strip()
        assert process.address.startswith("127.0.0.1:")
        yield process


@needs_ray
def test_a_cluster_gives_the_local_results_though_a_worker_is_killed(cluster, environment):
    save_pictures("in", 160)
    save_document("in/Scan, März.PDF", 2)
    Path("in/broken.jpg").write_bytes(b"\xff\xd8\xff")
    assert main(words("in", output="local.jsonl")) == 1

    assert main(words("in/00*")) == 0  # the cluster continues what one machine began
    with start(words("in", "--ray", cluster.address), env=environment) as job:
        try:
            wait_for_lines(job, 11)
            print(file=cluster.stdin, flush=True)
            assert cluster.stdout.readline() == "killed\n"
            assert count_lines() < 163
            assert "152 answered, 1 failed, 10 done before" in job.communicate(timeout=PATIENCE)[1]
        finally:
            job.kill()
    assert read() == read("local.jsonl")

    chosen = [line for line in read() if line["file"] in ("in/000.png", "in/Scan, März.PDF", "in/broken.jpg")]
    arguments = [cluster.address, tiny.checkpoint("smolvlm"), *{line["path"] for line in chosen}]
    subprocess.run([sys.executable, "-c", PIPELINE, *arguments], env=environment, check=True, timeout=PATIENCE)
    rows = json.loads(Path("rows.json").read_text())
    assert {(row["path"], row["page"], row["text"], bool(row["error"])) for row in rows} == {
        (line["path"], line["page"], line.get("text"), "error" in line) for line in chosen
    }

    reading = ["read", "-m", str(tiny.checkpoint("smolvlm")), "-t", "1", "-n", "6", "--ignore-eos", "in/*.pdf", "-o"]
    assert main([*reading, "local.md"]) == 1
    with start([*reading, "cluster.md", "--ray", cluster.address], env=environment) as job:
        try:
            assert "2 of 2 pages were not read well" in job.communicate(timeout=PATIENCE)[1]
        finally:
            job.kill()
    assert Path("cluster.md").read_text() == Path("local.md").read_text()


@needs_ray
def test_without_an_address_a_local_ray_starts(environment):
    from tiny import clips

    save_pictures("in", 2)
    Path("in/clip.mp4").write_bytes(clips.lossless(6, 1, 32, 32))
    labelling = ["-n", "-1", "--choices", "yes,no", "--segment", "2"]
    assert main(words("in", *labelling, output="local.jsonl")) == 0
    with start(words(*labelling, "--ray", "in"), env=environment) as job:
        try:
            assert "5 answered, 0 failed" in job.communicate(timeout=PATIENCE)[1]
        finally:
            job.kill()
    assert read() == read("local.jsonl")


@needs_ray
def test_an_address_where_nothing_listens_is_refused(capsys):
    save_pictures("in", 1)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        assert main(words("in", "--ray", address)) == 1
    assert f"there is no Ray cluster at {address}" in capsys.readouterr().err


def plan(nodes, **load):
    resources = [{"CPU": float(cpus), "GPU": float(gpus)} for cpus, gpus in nodes]
    return plan_actors(resources, {"threads": None, "backend": "torch", "device": None} | load)


@pytest.mark.parametrize(
    ("nodes", "load", "expected"),
    [
        ([(0, 0), (8, 0), (8, 0)], {}, Actors(2, 8, 0)),
        ([(2, 0), (16, 0), (32, 0)], {}, Actors(3, 16, 0)),
        ([(8, 0), (6, 0)], {"threads": 4}, Actors(3, 4, 0)),
        ([(4, 0), (32, 4), (12, 2)], {}, Actors(6, 6, 1)),
        ([(32, 4)], {"device": "cuda", "threads": 2}, Actors(4, 2, 1)),
        ([(32, 4)], {"backend": "cpu"}, Actors(1, 32, 0)),
        ([(32, 4)], {"device": "cpu"}, Actors(1, 32, 0)),
    ],
)
def test_the_resources_that_are_asked_for(nodes, load, expected):
    assert plan(nodes, **load) == expected


@pytest.mark.parametrize(
    ("nodes", "load", "message"),
    [
        ([(0, 0)], {}, "no node with a CPU"),
        ([(4, 0)], {"threads": 8}, "8 CPUs"),
        ([(4, 0)], {"device": "cuda"}, "no GPU"),
    ],
)
def test_a_request_that_would_wait_for_ever_is_refused(nodes, load, message):
    with pytest.raises(visum.BackendError, match=message):
        plan(nodes, **load)
