"""Timing one loaded model, stage by stage."""

import time
from collections.abc import Iterator, Mapping, Sized
from contextlib import contextmanager
from typing import Any

from visum.api.model import Model, runners
from visum.backends.cpu import abi
from visum.backends.cpu.engine import Engine
from visum.backends.cpu.executable import CpuExecutable
from visum.bench.projection import CORES, project
from visum.bench.work import Profile
from visum.engine.box_decoding import with_block
from visum.engine.decoder_runner import DecoderRunner
from visum.engine.frames import BLOCK
from visum.errors import RequestError
from visum.ops.backend import complete
from visum.ops.span import Span
from visum.ops.tensor import Bytes

QUESTION = "What does the text say?"
FILLER = "1, 2, 3, 4, " * 20  # about 256 tokens
DECODED_TOKENS = 128
_DEPTH = 256


def measure(model: Model, picture: Bytes, rounds: int, image_max_tokens: int | None) -> dict[str, Any]:
    """Each stage's best time. On the native back end two further rounds give the profile and the projection."""

    def first_token() -> Any:
        return model.ask(QUESTION, picture, max_tokens=1, temperature=0, image_max_tokens=image_max_tokens)

    def decode() -> Any:
        return model.stream(FILLER, max_tokens=DECODED_TOKENS + 1, temperature=0, ignore_eos=True, speculate=False)

    def decode_ms() -> float:
        answer = decode().result()
        check_decoded(answer.prompt_ids, answer.output_ids)
        return float(answer.timings["decode_ms"])

    decoding_ms = min(decode_ms() for _ in range(rounds))  # first, so that a small context is refused at once
    answers = [first_token() for _ in range(rounds)]
    ms = {
        stage: min(a.timings[f"{stage}_ms"] for a in answers) for stage in ("load", "preprocess", "encode", "prefill")
    }
    ms["decode"] = decoding_ms
    report: dict[str, Any] = {
        "image_tokens": answers[0].image_tokens,
        "prompt_tokens": len(answers[0].prompt_ids),
        "stages": {stage: {"ms": spent} for stage, spent in ms.items()},
        "tokens_per_second": 1000 * DECODED_TOKENS / ms["decode"],
        "window_pass_in_steps": _window_cost(runners(model)[1], rounds),
    }
    encoder, decoder = (runner.executable for runner in runners(model))
    if isinstance(encoder, CpuExecutable) and isinstance(decoder, CpuExecutable):

        def profile_stages(planned_threads: int) -> tuple[dict[str, Profile], Mapping[str, float]]:
            with _profiled(encoder, planned_threads) as encoding, _profiled(decoder, planned_threads) as prefill:
                timings = first_token().timings
            stream = decode()
            next(stream)
            with _profiled(decoder, planned_threads) as decoding:
                timings = {**timings, "decode_ms": stream.result().timings["decode_ms"]}
            return {"encode": encoding, "prefill": prefill, "decode": decoding}, timings

        report["profiles"], _ = profile_stages(0)
        profiles, timings = profile_stages(max(CORES))
        report["projection"] = {
            stage: project(profile.phases, timings[f"{stage}_ms"] / 1000, decoder.engine.threads)
            for stage, profile in profiles.items()
        }
    return report


def check_decoded(prompt_ids: Sized, output_ids: Sized) -> None:
    if len(output_ids) <= DECODED_TOKENS:
        needed = len(prompt_ids) + DECODED_TOKENS + 1
        raise RequestError(f"timing {DECODED_TOKENS} decoded tokens needs a context of {needed}. Raise -c.")


def add_ceilings(report: dict[str, Any], model: Model) -> None:
    """Turn the profiles into rates. Measuring the memory's rate takes much of it, so read the peak first."""
    profiles: Mapping[str, Profile] = report.pop("profiles", {})
    executable = runners(model)[1].executable
    if not profiles or not isinstance(executable, CpuExecutable):
        return
    engine = Engine(abi.instruction_sets()[-1], executable.engine.threads, exact=False)  # whatever VISUM_ISA says
    ceilings = {name: engine.measure_ceiling(name) for name in abi.CEILINGS}
    report["ceilings"] = {name: rate / 1e9 for name, rate in ceilings.items()}
    for stage, profile in profiles.items():
        ops = {name: cost.rates(ceilings) for name, cost in profile.costs.items()}
        report["stages"][stage] = profile.total(report["stages"][stage]["ms"] / 1000).rates(ceilings) | {"ops": ops}


@contextmanager
def _profiled(executable: CpuExecutable, planned_threads: int) -> Iterator[Profile]:
    executable.profiler = profile = Profile(executable, planned_threads)
    yield profile
    executable.profiler = None


def _window_cost(decoder: DecoderRunner, rounds: int) -> float:
    """A pass of 12 rows, all with logits, as verified box decoding makes it, in single-token steps."""
    state = decoder.new_state()
    complete(decoder.step([Span(state, [token % decoder.vocabulary for token in range(_DEPTH)])]))
    state.snapshot()

    def seconds(span: Span) -> float:
        started = time.perf_counter()
        complete(decoder.step([span]))
        state.rewind(_DEPTH)
        return time.perf_counter() - started

    single, twelve = Span(state, [0]), with_block(Span(state, range(BLOCK), 2 * BLOCK), 0)
    singles, twelves = zip(*((seconds(single), seconds(twelve)) for _ in range(3 * rounds)), strict=True)
    return float(min(twelves) / min(singles))
