"""A race with llama.cpp on the same files, picture and threads. The two take turns, and each one's best counts."""

import json
import shutil
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from visum.bench.processes import Timed, run_timed
from visum.bench.stages import DECODED_TOKENS, FILLER, QUESTION, check_decoded
from visum.checkpoint.pairing import GgufPair
from visum.errors import BackendError, RequestError

_FORMATS = ("PNG", "JPEG", "GIF", "BMP")  # those of stb_image; the others depend on how llama.cpp was built
_CONTEXT = 4096  # llama.cpp allocates all of its context at the start, so the trained length would slow it


def find_programs(folder: Path) -> tuple[str, str]:
    cli, bench = (shutil.which(name, path=folder) for name in ("llama-mtmd-cli", "llama-bench"))
    if not cli or not bench:
        raise RequestError(f"{folder} must hold llama-mtmd-cli and llama-bench. Give the bin folder of a build.")
    return cli, bench


def check_picture(image: Path, file_format: str) -> None:
    if file_format not in _FORMATS:
        raise RequestError(f"{image} is a {file_format} file, which llama.cpp may not read. Race on a PNG or JPEG.")
    if "," in str(image):
        raise RequestError(f"llama.cpp takes {image} for a list of files. Race on a path with no comma.")


def race(
    programs: tuple[str, str],
    pair: GgufPair,
    image: Path,
    threads: int,
    context: int | None,
    template: str | None,
    rounds: Iterable[int],
    own_flags: Sequence[str],
) -> dict[str, Any]:
    """The first token counts the whole process. llama.cpp gets the better of its two attention settings."""
    cli, bench = programs
    files = ["-m", pair.text.path, "--mmproj", pair.mmproj.path, "-t", threads, "-c", context or _CONTEXT, "--temp", 0]
    files += ["--chat-template", template] if template else []
    jinja = [] if template and "{" not in template else ["--jinja"]  # with it, llama.cpp takes a name for source
    question = ["--image", image, "-p", QUESTION, "-n", 1]
    visum = [sys.executable, "-m", "visum", "run", "--json", "--speculate", "off", *files, *own_flags]
    decoding = ["-m", pair.text.path, "-t", threads, "-p", 0, "-n", DECODED_TOKENS, "-d", 256, "-r", 1, "-fa", "0,1"]
    ours: list[Timed] = []
    theirs: list[Timed] = []
    our_rates, their_rates = [], []
    for _ in rounds:
        reply = json.loads(run_timed([*visum, "-p", FILLER, "-n", DECODED_TOKENS + 1, "--ignore-eos"]).output)
        check_decoded(reply["prompt_ids"], reply["output_ids"])
        our_rates.append(1000 * DECODED_TOKENS / reply["timings"]["decode_ms"])
        ours.append(run_timed([*visum, *question]))
        theirs += [run_timed([cli, *files, *question, *jinja, "--no-warmup", "-fa", fa]) for fa in ("on", "off")]
        their_rates += _read_rates(bench, run_timed([bench, *decoding, "-o", "json"]).output)

    def side(runs: list[Timed], rates: list[float]) -> dict[str, float]:
        return {"first_token_s": min(runs).seconds, "peak_mb": min(runs).peak_mb, "tokens_per_second": max(rates)}

    return {
        "visum": side(ours, our_rates),
        "llama_cpp": side(theirs, their_rates),
        "first_token_ratio": min(theirs).seconds / min(ours).seconds,
        "decode_ratio": max(our_rates) / max(their_rates),
    }


def _read_rates(bench: str, output: str) -> list[float]:
    try:
        rates = [float(row["avg_ts"]) for row in json.loads(output)]
    except (ValueError, TypeError, KeyError):
        rates = []
    if not rates:
        raise BackendError(f"{bench} printed no avg_ts in JSON, but {output[:100]!r}. Use a recent build of llama.cpp.")
    return rates
