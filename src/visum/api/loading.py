"""From a model's name to a model that answers."""

import contextlib
import math
import os
import threading
import time
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Literal

from visum.adapters.changes import Adapter
from visum.adapters.sources import Lora, open_adapters
from visum.api.adapting import adapt
from visum.api.memory import MemoryCheck
from visum.api.model import Model
from visum.api.sources import open_model, preset_of, warn_of_unknown_keys
from visum.architectures.recording import Recording
from visum.backends import Backends, open_backends
from visum.checkpoint.fingerprint import stamp_of
from visum.checkpoint.folder import Checkpoint
from visum.checkpoint.settings import Settings
from visum.engine.decoder_runner import DecoderRunner
from visum.engine.encoder_runner import EncoderRunner
from visum.engine.generation import check_generation
from visum.engine.messages import choose_template
from visum.engine.options import check_number
from visum.errors import Error, RequestError
from visum.families.base import Family
from visum.families.registry import check_vocabulary, open_family
from visum.ops.backend import Precision
from visum.quantising.mixes import mix_name

MOST_THREADS = 1024


def load(
    model: str | os.PathLike[str],
    mmproj: str | os.PathLike[str] | None = None,
    *,
    lora: Lora | None = None,
    quantize: str | None = None,
    backend: str = "auto",
    device: str | None = None,
    precision: Precision = "fast",
    kv_cache: Literal["int8"] | None = None,
    threads: int | None = None,
    context: int | None = None,
    chat_template: str | None = None,
    parallel: int = 8,
    cache_mb: int = 1024,
    progress: bool = False,
    refresh: bool = False,
) -> Model:
    """Load a checkpoint folder, a hub name, a GGUF file, `hf:user/repo[:quant]` or `ollama:name[:tag]`.

    `parallel` answers run at once, and others wait. `cache_mb` bounds the encoded pictures and prompt states that
    are kept between requests. With `progress`, a download shows a bar. A hub name may end in `@revision`; with
    `refresh`, the hub is asked for a newer commit than the cached one.

    `lora` is an adapter (a PEFT folder, its hub name or a GGUF file), a list of them, or a dict that gives each one's
    scale. `quantize` is a type such as "q4_k_m" for a checkpoint's text model; the result is kept for the next time.
    `kv_cache="int8"` halves the memory that a long context takes and reads, at a small cost in accuracy.
    """
    return load_on(
        check_and_open_backends(backend, precision, threads, device, kv_cache),
        model,
        mmproj,
        lora=lora,
        quantize=quantize,
        threads=threads,
        context=context,
        chat_template=chat_template,
        parallel=parallel,
        cache_mb=cache_mb,
        progress=progress,
        refresh=refresh,
    )


def check_and_open_backends(
    name: str, precision: Precision, threads: int | None, device: str | None, kv_cache: str | None
) -> Backends:
    if precision not in ("exact", "fast"):
        raise RequestError(f"precision must be exact or fast, not {precision!r}.")
    threads = None if threads is None else check_number("threads", threads, int, 1, MOST_THREADS)
    return open_backends(name, precision, threads, device, kv_cache)


def load_on(
    backends: Backends,
    model: str | os.PathLike[str],
    mmproj: str | os.PathLike[str] | None = None,
    *,
    lora: Lora | None = None,
    quantize: str | None = None,
    threads: int | None = None,
    context: int | None = None,
    chat_template: str | None = None,
    parallel: int = 8,
    cache_mb: int = 1024,
    progress: bool = False,
    refresh: bool = False,
) -> Model:
    """As `load`, on back ends that other models may share. `threads` is only for quantising."""
    context = None if context is None else check_number("context", context, int, 1, math.inf)
    parallel = check_number("parallel", parallel, int, 1, 1024)
    cache_mb = check_number("cache_mb", cache_mb, int, 0, math.inf)
    mix = None if quantize is None else mix_name(quantize)

    started = time.perf_counter()
    memory = MemoryCheck(model, backends)
    adapters = open_adapters(lora, progress, refresh)
    check = partial(check_fit, memory, adapters, mix)
    source = open_model(model, mmproj, progress=progress, refresh=refresh, check_fit=check)
    if not mix:
        memory.check_before_mapping(source)
    family = adapt(open_family(source), adapters)
    preset = preset_of(source, model, own_template=chat_template is not None)
    if preset.generation:
        family.generation = Settings({**family.generation.values, **preset.generation}, f"{model}'s Modelfile")
    check_generation(family.generation)
    context = context or preset.context
    if context and context > family.decoder.context:
        warnings.warn(
            f"{model} was trained on {family.decoder.context} positions, and answers may decay past them.", stacklevel=3
        )
    template = None if chat_template is None else choose_template(family, chat_template)
    if mix:
        from visum.api.quantised import quantise

        check_fit(memory, (), mix, family, family.record())
        quantise(family, mix, adapters, threads, progress)
    recording = family.record()
    memory.check(family, recording)
    warn_of_unknown_keys(family)
    if family.licence:
        warnings.warn(family.licence[1], stacklevel=3)
    stamp = repr((stamp_of(source.weight_paths()), [adapter.identity() for adapter in adapters], mix))
    for program in recording.stages.values():
        program.weights_stamp = stamp
    # Packing runs in native code, without the GIL, so the tokenizer is built meanwhile.
    reader = threading.Thread(target=_read_text_parts, args=(family,), daemon=True)
    reader.start()
    encoder = EncoderRunner(recording.encoder, backends)
    decoder = DecoderRunner(recording.decoder, backends)
    reader.join()
    check_vocabulary(family)
    return Model(
        family,
        template or family.template,
        backends,
        encoder,
        decoder,
        name=source.name if isinstance(source, Checkpoint) else source.text.path.name,
        context=context or family.decoder.context,
        parallel=parallel,
        system=preset.system,
        cache_bytes=cache_mb << 20,
        load_seconds=time.perf_counter() - started,
    )


def check_fit(
    memory: MemoryCheck | None, adapters: Sequence[Adapter], mix: str | None, family: Family, recording: Recording
) -> None:
    """Refuse adapters or a type that do not suit the model, and a result that is too large. No weight is read."""
    if adapters:
        recording = (family := adapt(family, adapters)).record()
    if mix:
        from visum.api.quantised import as_if_quantised

        recording = (family := as_if_quantised(family, mix_name(mix))).record()
    if memory:
        memory.check(family, recording)


def _read_text_parts(family: Family) -> None:
    with contextlib.suppress(Error):  # the loading thread meets the same error when it asks for them
        _ = family.tokenizer, family.template.takes_parts
