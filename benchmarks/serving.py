"""Tokens per second with one stream and with four, and the wait for a first and a second question about a picture.

Both servers get the same requests, one server at a time. Tokens per second count every stream's tokens from the moment
that all are answering until the first ends, so no prompt is in them. Each figure is a median.

The gaps are those between a stream's tokens, from when another client sends a new picture until its first token.
That stream does not speculate, so each of its tokens is a step.
"""

import argparse
import asyncio
import base64
import io
import json
import socket
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path
from statistics import median

import httpx
from PIL import Image

VISUM = [sys.executable, "-c", "import sys, visum.cli; sys.exit(visum.cli.main())", "serve"]
STREAMS = 4
LONG_ANSWER = 1500  # tokens
QUESTIONS = ["Describe this image.", "What does the text say?", "Which colours are there?", "Tell a story about it."]


def variant(path: Path, number: int) -> str:
    """The picture with one pixel changed, so that no cache has it."""
    picture = Image.open(path).convert("RGB")
    picture.putpixel((0, 0), (number, 0, 0))
    picture.save(file := io.BytesIO(), "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


async def token_times(
    client: httpx.AsyncClient, url: str, question: str, tokens: int, times: list[float] | None = None, **fields: object
) -> list[float]:
    """When each piece of text came. The client shares the CPU with the server, so it parses none of them."""
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    request = {"messages": [{"role": "user", "content": content}], "max_tokens": tokens}
    request |= {"stream": True, "temperature": 0, "ignore_eos": True} | fields
    times = [] if times is None else times
    async with client.stream("POST", "/v1/chat/completions", json=request) as response:
        response.raise_for_status()
        async for events in response.aiter_bytes():
            times += [time.perf_counter()] * events.count(b'"content":"')
    return times


async def wait_ms(client: httpx.AsyncClient, url: str, question: str) -> float:
    started = time.perf_counter()
    return 1000 * ((await token_times(client, url, question, 2))[0] - started)


async def rate(client: httpx.AsyncClient, url: str, streams: int, tokens: int) -> float:
    answers = await asyncio.gather(*(token_times(client, url, QUESTIONS[n], tokens) for n in range(streams)))
    start, end = max(times[0] for times in answers), min(times[-1] for times in answers)
    return sum(start < moment <= end for times in answers for moment in times) / (end - start)


async def beside_a_picture(client: httpx.AsyncClient, known: str, new: str) -> tuple[float, float, float]:
    """A stream's median and worst gap, and the wait of the client that sent the picture, in milliseconds."""
    times: list[float] = []
    stream = asyncio.create_task(token_times(client, known, QUESTIONS[3], LONG_ANSWER, times, speculate=False))
    while len(times) < 4 and not stream.done():
        await asyncio.sleep(0.01)
    first = len(times) - 1
    wait = await wait_ms(client, new, QUESTIONS[0])
    if stream.done():
        sys.exit("the stream ended before the other client was answered. Use a smaller picture.")
    gaps = [1000 * (later - earlier) for earlier, later in pairwise(sorted({*times[first:], time.perf_counter()}))]
    stream.cancel()
    await asyncio.wait([stream])
    return median(gaps), max(gaps), wait


async def measure(server: subprocess.Popen[bytes], port: int, arguments: argparse.Namespace) -> dict[str, float]:
    async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False) as client:
        while not await is_healthy(client):
            if server.poll() is not None:
                sys.exit(f"the server ended with status {server.returncode}")
            await asyncio.sleep(0.1)
        firsts, seconds, ones, fours = [], [], [], []
        for number in range(arguments.repeats):
            url = variant(arguments.image, number)
            firsts.append(await wait_ms(client, url, QUESTIONS[0]))
            seconds.append(await wait_ms(client, url, QUESTIONS[1]))
        # llama-server's cache is per slot, so each slot must see the picture once.
        await asyncio.gather(*(token_times(client, url, question, 2) for question in QUESTIONS))
        for _ in range(arguments.repeats):
            ones.append(await rate(client, url, 1, arguments.tokens))
            fours.append(await rate(client, url, STREAMS, arguments.tokens))
        new = [variant(arguments.image, arguments.repeats + number) for number in range(arguments.repeats)]
        paces = [await beside_a_picture(client, url, picture) for picture in new]
    first, second, one, four = map(median, (firsts, seconds, ones, fours))
    figures = {"1 stream, tokens/s": one, f"{STREAMS} streams, tokens/s": four, "batching gain": four / one}
    figures |= {"first question, ms": first, "second question, ms": second, "cache gain": first / second}
    names = "median gap beside a picture, ms", "worst gap beside a picture, ms", "first question beside a stream, ms"
    return figures | dict(zip(names, map(median, zip(*paces, strict=True)), strict=True))


async def is_healthy(client: httpx.AsyncClient) -> bool:
    try:
        return (await client.get("/health")).is_success
    except httpx.TransportError:
        return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model", required=True)
    parser.add_argument("--mmproj")
    parser.add_argument("--image", type=Path, required=True)
    parser.add_argument("--llama-server", metavar="PROGRAM", help="measure this instead of visum")
    parser.add_argument("-t", "--threads", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [arguments.llama_server, "-c", str(2048 * STREAMS)] if arguments.llama_server else VISUM
    command += ["-m", arguments.model, *f"--host 127.0.0.1 --port {port} -t {arguments.threads} -np {STREAMS}".split()]
    command += ["--mmproj", arguments.mmproj] if arguments.mmproj else []
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL) as server:
        try:
            figures = asyncio.run(measure(server, port, arguments))
        finally:
            server.terminate()
    print(json.dumps({name: round(value, 2) for name, value in figures.items()}, indent=2))


if __name__ == "__main__":
    main()
