"""Send a server mixed requests: good ones, bad pictures, disconnects and more than its queue holds.

It fails on any 5xx or line in the log, on an answer that differs from the same request's alone and uncached, on a slot
that stays taken, and on memory that grows after the first quarter. Use a tiny model.
"""

import argparse
import base64
import io
import json
import random
import re
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx
import numpy as np
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

CHAT = "/v1/chat/completions"
VISUM = [sys.executable, "-c", "import sys, visum.cli; sys.exit(visum.cli.main())"]
SLOTS, QUEUE, CLIENTS, ROUNDS = 4, 4, 10, 8
KINDS = {"whole": 8, "streamed": 6, "bad picture": 2, "bad field": 1, "leaves mid-stream": 2, "leaves waiting": 1}
Json = dict[str, Any]


def request_for(text: str, picture: bytes | None, **fields: Any) -> Json:
    content: list[Json] = [{"type": "text", "text": text}]
    if picture is not None:
        url = "data:image/png;base64," + base64.b64encode(picture).decode()
        content.insert(0, {"type": "image_url", "image_url": {"url": url}})
    return {"messages": [{"role": "user", "content": content}], "logprobs": True, "max_tokens": 12} | fields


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


def exercise(client: httpx.Client, cases: list[tuple[Json, list[Json]]], seed: int) -> str:
    chance = random.Random(seed)
    (kind,), (request, expected) = chance.choices(list(KINDS), list(KINDS.values())), chance.choice(cases)
    endless = request_for("Go on.", noise(seed), max_tokens=2000, ignore_eos=True)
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
        return _outcome(kind, client.post(CHAT, json=request_for("Read it.", broken)).status_code, 400)
    if kind == "bad field":
        return _outcome(kind, client.post(CHAT, json=request | {"top_p": 7}).status_code, 400)
    response = client.post(CHAT, json=request | {"stream": kind == "streamed"})
    if response.status_code == 200 and tokens_of(response) != expected:
        return f"FAILED: a wrong answer, {kind}"
    return _outcome(kind, response.status_code, 200)


def _outcome(kind: str, status: int, wanted: int) -> str:
    if status == 429:
        time.sleep(0.1)
        return "refused with 429"
    return kind if status == wanted else f"FAILED: status {status}, {kind}"


def settled_megabytes(client: httpx.Client) -> float:
    """The server's resident memory, once it is idle."""
    for _ in range(600):
        families = text_string_to_metric_families(client.get("/metrics").text)
        values = {sample.name: sample.value for family in families for sample in family.samples}
        if values["visum_requests_running"] == values["visum_requests_waiting"] == 0:
            return values.get("process_resident_memory_bytes", 0) / 2**20
        time.sleep(0.1)
    sys.exit("FAILED: a slot stays taken")


def soak(client: httpx.Client, requests: int, growth_mb: float) -> bool:
    cases = [(r, tokens_of(client.post(CHAT, json=r | {"cache_prompt": False}))) for r in good_requests()]
    outcomes: Counter[str] = Counter()
    memory = []
    with ThreadPoolExecutor(CLIENTS) as pool:
        for first in range(ROUNDS):
            outcomes.update(pool.map(lambda seed: exercise(client, cases, seed), range(first, requests, ROUNDS)))
            memory.append(settled_megabytes(client))
    for outcome, count in outcomes.most_common():
        print(f"{count:6} {outcome}")
    print("Resident MiB after each eighth:", *(f"{megabytes:.1f}" for megabytes in memory))
    return memory[-1] - memory[1] <= growth_mb and not any(outcome.startswith("FAILED") for outcome in outcomes)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model", required=True)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--growth-mb", type=float, default=10, help="the allocator's slack (default: 10)")
    arguments = parser.parse_args()
    flags = f"--port 0 -t 1 --backend cpu --precision exact -np {SLOTS} --queue {QUEUE} --cache-ram 4".split()
    with subprocess.Popen(
        [*VISUM, "serve", "-m", arguments.model, *flags], stderr=subprocess.PIPE, text=True
    ) as server:
        assert server.stderr
        try:
            url = next(match[1] for line in server.stderr if (match := re.search(r"serving .* at (\S+)", line)))
            with httpx.Client(base_url=url, timeout=120, trust_env=False) as client:
                passed = soak(client, arguments.requests, arguments.growth_mb)
        finally:
            server.terminate()
        log = server.stderr.read()
    print(log, end="")
    return int(not passed or bool(log) or server.returncode != 0)


if __name__ == "__main__":
    sys.exit(main())
