"""Send a server mixed requests: good ones, bad pictures, disconnects, more than its queue holds, and costly inputs.

It fails on any 5xx or line in the log, on an answer that differs from the same request's alone and uncached, on a place
that stays taken, on memory that grows after the first quarter, and on a slow answer beside a costly request or a slow
end after SIGTERM. The server runs under a cap on its memory. Use a tiny model.

With -m three times, the models share a budget that holds two. Each answer is compared with that of a server that has
only its model, and memory is measured with all of them unloaded.
"""

import argparse
import io
import json
import random
import re
import resource
import socket
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import httpx
import numpy as np
from costly_requests import COSTLY, Json, request_for
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families
from protocol_requests import PROTOCOLS

CHAT = "/v1/chat/completions"
VISUM = [sys.executable, "-c", "import sys, visum.cli; sys.exit(visum.cli.main())"]
SLOTS, QUEUE, CLIENTS, ROUNDS = 4, 4, 10, 8
KINDS = {"whole": 8, "streamed": 6, "bad picture": 2, "bad field": 1, "leaves mid-stream": 2, "leaves waiting": 1}
KINDS |= dict.fromkeys(PROTOCOLS, 2)
FLAGS = f"--port 0 -t 1 --backend cpu --precision exact -np {SLOTS} --queue {QUEUE} --cache-ram 4".split()
FLAGS += ["--temp", "0", "--quiet"]  # a checkpoint may ask for sampling
CACHE_BYTES = 4 << 20
REFUSED = "refused with 429"
QUESTION = "What is it?"
Case = tuple[Json, list[Json]]  # a request, and its answer's tokens


@dataclass(frozen=True)
class Expected:
    """What a model answers alone and uncached."""

    name: str
    cases: list[Case]
    texts: dict[bool, list[str | None]]  # to QUESTION about each picture of `noise`, by the protocol's `raw`
    memory_bytes: int


def noise(seed: int) -> bytes:
    """Many share a size, so a cache that confused them would show."""
    pixels = np.random.default_rng(seed).integers(0, 256, (64 + 48 * (seed % 3), 96, 3), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def good_requests() -> list[Json]:
    variants: list[Json] = [{}, {"temperature": 1.0, "seed": 3}, {"json_schema": {"type": "array"}}]
    pictures = [None, *map(noise, range(19))]
    return [request_for(f"Question {n}.", p, **fields) for p in pictures for n, fields in enumerate(variants)]


def tokens_of(response: httpx.Response) -> list[Json]:
    if response.headers["content-type"].startswith("application/json"):
        replies = [response.json()]
    else:
        replies = [json.loads(line[6:]) for line in response.text.split("\n\n") if line.startswith("data: {")]
    choices = (choice for reply in replies for choice in reply["choices"] if choice["logprobs"])
    return [token for choice in choices for token in choice["logprobs"]["content"]]


def answers_alone(client: httpx.Client, name: str) -> Expected:
    requests = [request | {"model": name} for request in good_requests()]
    cases = [(r, tokens_of(client.post(CHAT, json=r | {"cache_prompt": False}).raise_for_status())) for r in requests]
    protocols = PROTOCOLS["Chat Completions"], PROTOCOLS["Completions"]
    texts = {p.raw: [p.ask(client, name, QUESTION, noise(seed), False)[1] for seed in range(6)] for p in protocols}
    assert None not in (*texts[False], *texts[True])
    return Expected(name, cases, texts, client.get("/props").json()["memory_bytes"] + CACHE_BYTES)


def exercise(client: httpx.Client, models: Sequence[Expected], seed: int) -> str:
    chance = random.Random(seed)
    model = chance.choice(models)
    (kind,), (request, expected) = chance.choices(list(KINDS), list(KINDS.values())), chance.choice(model.cases)
    endless = request_for("Go on.", noise(seed), max_tokens=2000, ignore_eos=True, model=model.name)
    if kind in PROTOCOLS:
        number = chance.randrange(len(texts := model.texts[PROTOCOLS[kind].raw]))
        status, text = PROTOCOLS[kind].ask(client, model.name, QUESTION, noise(number), chance.random() < 0.5)
        wrong = status == 200 and text != texts[number]
        return f"FAILED: a wrong answer, {kind}" if wrong else _outcome(kind, status, 200)
    if kind == "leaves waiting":
        try:
            response = client.post(CHAT, json=endless, timeout=httpx.Timeout(60, read=chance.uniform(0.001, 0.05)))
        except httpx.ReadTimeout:
            return kind
        return _outcome(kind, response.status_code, 200)
    if kind == "leaves mid-stream":
        with client.stream("POST", CHAT, json=endless | {"stream": True}) as response:
            list(zip(range(chance.randrange(8)), response.iter_lines(), strict=False))
        return _outcome(kind, response.status_code, 200)
    if kind == "bad picture":
        broken = chance.choice([noise(seed)[: chance.randrange(9000)], chance.randbytes(300)])
        return _outcome(
            kind, client.post(CHAT, json=request_for("Read it.", broken, model=model.name)).status_code, 400
        )
    if kind == "bad field":
        return _outcome(kind, client.post(CHAT, json=request | {"top_p": 7}).status_code, 400)
    response = client.post(CHAT, json=request | {"stream": kind == "streamed"})
    if response.status_code == 200 and tokens_of(response) != expected:
        return f"FAILED: a wrong answer, {kind}"
    return _outcome(kind, response.status_code, 200)


def _outcome(kind: str, status: int, wanted: int) -> str:
    if status == 429:
        return REFUSED
    return kind if status == wanted else f"FAILED: status {status}, {kind}"


def metrics(client: httpx.Client) -> dict[str, float]:
    families = text_string_to_metric_families(client.get("/metrics").text)
    totals: Counter[str] = Counter()
    for sample in (sample for family in families for sample in family.samples):
        totals[sample.name] += sample.value
    return totals


def settled_megabytes(client: httpx.Client, unloading: Sequence[Expected] = ()) -> float:
    """The server's resident memory, once it is idle."""
    busy = ["visum_requests_running", "visum_requests_waiting", "visum_job_threads"]
    busy += ["visum_models_bytes"] if unloading else []
    for _ in range(600):
        for model in unloading:
            client.post("/api/generate", json={"model": model.name, "keep_alive": 0})
        values = metrics(client)
        if not any(values[name] for name in busy):
            return values["process_resident_memory_bytes"] / 2**20
        time.sleep(0.1)
    sys.exit("FAILED: a slot stays taken, or a model stays loaded")


def soak(client: httpx.Client, models: Sequence[Expected], requests: int, growth_mb: float) -> bool:
    outcomes: Counter[str] = Counter()
    memory, several, most_loaded = [], len(models) > 1, 0.0

    def visit(seed: int) -> str:
        if (outcome := exercise(client, models, seed)) == REFUSED:
            time.sleep(1 if several else 0.1)  # or all the requests would be refused during a few loads
        return outcome

    with ThreadPoolExecutor(CLIENTS) as pool:
        for first in range(ROUNDS):
            for outcome in pool.map(visit, range(first, requests, ROUNDS)):
                outcomes[outcome] += 1
                most_loaded = max(most_loaded, metrics(client)["visum_model_loaded"] if several else 1)
            memory.append(settled_megabytes(client, models if several else ()))
    for outcome, count in outcomes.most_common():
        print(f"{count:6} {outcome}")
    print("Resident MiB after each eighth:", *(f"{megabytes:.1f}" for megabytes in memory))
    if several:
        print(f"{metrics(client)['visum_model_loads_total']:g} loads, and at most {most_loaded:g} models at once")
    failed = any(outcome.startswith("FAILED") for outcome in outcomes) or most_loaded > max(len(models) - 1, 1)
    return memory[-1] - memory[1] <= growth_mb and not failed


def post_without_reading(client: httpx.Client, request: Json, *, missing_bytes: int = 0) -> socket.socket:
    content = json.dumps(request).encode()
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.connect((client.base_url.host, client.base_url.port))
    head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content) + missing_bytes}\r\n\r\n"
    connection.sendall(head.encode() + content)
    return connection


def bystander(client: httpx.Client, case: Case, others: Sequence[Future[httpx.Response]] = ()) -> float:
    """The longest that /health or a small picture's answer takes until the others are done."""
    longest = 0.0
    while not (longest and all(other.done() for other in others)):
        started = time.perf_counter()
        client.get("/health").raise_for_status()
        between = time.perf_counter()
        if tokens_of(client.post(CHAT, json=case[0]).raise_for_status()) != case[1]:
            sys.exit("FAILED: a wrong answer beside a costly request")
        longest = max(longest, between - started, time.perf_counter() - between)
        time.sleep(0.1)
    return longest


def costly_inputs(client: httpx.Client, case: Case, wait_seconds: float) -> bool:
    """Two clients send each at once, and a third must not notice. Then two more send it and leave."""
    passed = True

    def report(name: str, outcome: str, good: bool, longest: float) -> None:
        nonlocal passed
        passed &= (good := good and longest <= wait_seconds)
        print(f"{'' if good else 'FAILED: '}{name}: {outcome}; others waited {longest:.2f} s at most", flush=True)

    with ThreadPoolExecutor(2) as pool:
        for name, (make, allowed) in COSTLY.items():
            request, started = make(), time.perf_counter()
            both = [pool.submit(client.post, CHAT, json=request) for _ in range(2)]
            longest = bystander(client, case, both)
            statuses, seconds = {future.result().status_code for future in both}, time.perf_counter() - started
            starved = any("out of memory" in future.result().text for future in both)
            with post_without_reading(client, request), post_without_reading(client, request):
                time.sleep(0.3)
            left = time.perf_counter()
            settled_megabytes(client)
            outcome = f"{max(statuses)} in {seconds:.1f} s; idle {time.perf_counter() - left:.1f} s after leaving"
            report(name, outcome, statuses <= set(allowed) and not starved, longest)

    # More of each than the server has places. The replies are larger than the sockets' buffers.
    flood = request_for("Go on.", None, max_tokens=700, ignore_eos=True, top_logprobs=100)
    stalling = {"streams not read": (True, 0), "replies not read": (False, 0), "uploads not finished": (False, 1)}
    for name, (stream, missing_bytes) in stalling.items():
        with ExitStack() as connections:
            for _ in range(SLOTS + QUEUE + 1):
                request = flood | {"stream": stream}
                connections.enter_context(post_without_reading(client, request, missing_bytes=missing_bytes))
                time.sleep(0.05)
                settled_megabytes(client)
            values = metrics(client)
            outcome = f"{values['visum_requests_receiving']:g} receiving, {values['visum_requests_sending']:g} sending"
            report(name, outcome, True, bystander(client, case))
    return passed


def stop_promptly(server: subprocess.Popen[str], client: httpx.Client, wait_seconds: float) -> bool:
    """SIGTERM comes just after the clients of some costly requests have left."""
    with ExitStack() as connections:
        for name in ("a PDF of nested forms", "a slow schema", "a picture of 100 megapixels", "a picture of 1x200,000"):
            connections.enter_context(post_without_reading(client, COSTLY[name][0]()))
        time.sleep(0.5)
    started = time.perf_counter()
    server.terminate()
    server.wait(60)
    print(f"SIGTERM: ended in {(seconds := time.perf_counter() - started):.1f} s")
    return seconds <= wait_seconds


@contextmanager
def serving(flags: Sequence[str]) -> Iterator[tuple[subprocess.Popen[str], httpx.Client]]:
    with subprocess.Popen([*VISUM, "serve", *FLAGS, *flags], stderr=subprocess.PIPE, text=True) as server:
        assert server.stderr
        try:
            while not (match := re.search(r"serving .* at (\S+)", line := server.stderr.readline())):
                if not line:
                    sys.exit("FAILED: the server did not start")
                print(line, end="")
            with httpx.Client(base_url=match[1], timeout=120, trust_env=False) as client:
                yield server, client
        finally:
            server.terminate()
            print(log := server.stderr.read(), end="")
    if log or server.returncode:
        sys.exit("FAILED: the server logged an error, or ended badly")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("-m", "--model", action="append", required=True, help="repeat it for a budget that holds all but one")
    add("--requests", type=int, default=2000)
    add("--growth-mb", type=float, default=10, help="the allocator's slack (default: 10)")
    add("--costly", action=argparse.BooleanOptionalAction, default=True, help="also send the costly inputs")
    add("--wait-seconds", type=float, default=3, help="how long those may delay anything else (default: 3)")
    add("--cap-mb", type=int, default=2000, help="of each process's writable memory, by RLIMIT_DATA (default: 2000)")
    arguments = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_DATA, (arguments.cap_mb * 10**6,) * 2)  # the server and its children inherit it
    flags, models = ["-m", arguments.model[0]], []
    if len(arguments.model) > 1:
        for number, path in enumerate(arguments.model):
            with serving(["-m", path]) as (_, client):
                models.append(answers_alone(client, f"model-{number}"))
        flags = [f"--add-model={model.name}={path}" for model, path in zip(models, arguments.model, strict=True)]
        flags += ["--models-ram", str((sum(model.memory_bytes for model in models) - 1) >> 20)]
    with serving(flags) as (server, client):
        models = models or [answers_alone(client, "any")]
        passed = soak(client, models, arguments.requests, arguments.growth_mb)
        if arguments.costly:
            passed &= costly_inputs(client, models[0].cases[3], arguments.wait_seconds)
            passed &= stop_promptly(server, client, arguments.wait_seconds)
            print(f"Peak resident MiB: {resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024:.0f}")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
