"""`visum serve`."""

import argparse
import gc
import math
import os
import re
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import visum
from visum.cli import flags
from visum.cli.terminal import INTERRUPTED, note

if TYPE_CHECKING:
    from visum.server.offers import Offer
    from visum.server.settings import Settings

_CHANGES = ("lora", "quantize", "chat_template")
_FOR_THE_FIRST = ("alias", "mmproj", *_CHANGES)
_FOR_SEVERAL = ("models_ram", "idle_timeout")
_EXTRA = ("fastapi", "httpx", "prometheus_client", "uvicorn")


def configure(parser: argparse.ArgumentParser) -> None:
    flags.add_model_flags(parser, required=False)
    add = parser.add_argument_group("several models", "With no model named, those on this machine.").add_argument
    another = "serve this model too, from its first use; MODEL is as for -m; repeatable"
    add("--add-model", type=_named_model, action="append", default=[], metavar="NAME=MODEL", help=another)
    add("--models-ram", type=int, metavar="N", help="MiB for all loaded models (default: 3/4 of the memory)")
    idle = "unload a model that has been unused for so long; -1 is never (default: 300)"
    add("--idle-timeout", type=float, metavar="SECONDS", help=idle)
    add = parser.add_argument_group("server").add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1, this machine only)")
    add("--port", type=int, default=8080, metavar="N", help="0 takes a free one (default: 8080)")
    add("-a", "--alias", metavar="NAME", help="the model's name in replies")
    add("-np", "--parallel", type=int, default=4, metavar="N", help="answers that run at once (default: 4)")
    add("--queue", type=int, default=64, metavar="N", help="requests that may wait; more get a 429 (default: 64)")
    cache = "MiB for each model's encoded pictures and prompt states (default: 1024)"
    add("-cram", "--cache-ram", type=int, default=1024, metavar="N", help=cache)
    keys = "require one of these keys, separated by commas (default: $VISUM_API_KEY)"
    add("--api-key", metavar="KEYS", help=keys)
    add("--cors-origins", default="", metavar="ORIGINS", help="web pages that may call it, separated by commas, or *")
    add("--media-path", type=Path, metavar="FOLDER", help="allow file:// pictures from this folder")
    add("--media-urls", action="store_true", help="allow http(s) pictures from public addresses")
    grace = "how long answers may go on after SIGTERM (default: 30)"
    add("--shutdown-timeout", type=float, default=30, metavar="SECONDS", help=grace)
    add("-q", "--quiet", "--log-disable", action="store_true", help="log only errors and warnings")
    flags.add_generation_flags(parser)


def execute(arguments: argparse.Namespace) -> None:
    if not all(map(find_spec, _EXTRA)):
        raise visum.Error('the server needs the serve extra. In visum\'s folder, run: pip install ".[serve]"')
    from visum.engine.options import check_number
    from visum.server.guard import is_loopback
    from visum.server.log import logging_to_stderr
    from visum.server.offers import default_budget
    from visum.server.residency import FOR_EVER
    from visum.server.running import Server
    from visum.server.settings import Settings

    if arguments.media_path and not arguments.media_path.is_dir():
        raise visum.RequestError(f"--media-path {arguments.media_path} is not a folder. Check the path.")
    alone = arguments.model is not None and not arguments.add_model
    _check_scope(arguments, alone)
    budget = None if alone else default_budget()
    if arguments.models_ram is not None:
        budget = check_number("--models-ram", arguments.models_ram, int, 1, math.inf) << 20
    idle = {None: Settings.idle_seconds, -1: FOR_EVER}.get(arguments.idle_timeout, arguments.idle_timeout)
    settings = Settings(
        host=arguments.host,
        port=arguments.port,
        alias=arguments.alias,
        parallel=check_number("--parallel", 4 if arguments.parallel == -1 else arguments.parallel, int, 1, 1024),
        queue=check_number("--queue", arguments.queue, int, 0, math.inf),
        api_keys=_keys(os.environ.get("VISUM_API_KEY") if arguments.api_key is None else arguments.api_key),
        origins=tuple(map(_origin, _listed(arguments.cors_origins))),
        media_path=arguments.media_path,
        media_urls=arguments.media_urls,
        shutdown_seconds=check_number("--shutdown-timeout", arguments.shutdown_timeout, float, 0, math.inf),
        memory_bytes=budget,
        idle_seconds=check_number("--idle-timeout", idle, float, 0, math.inf),
        defaults=flags.generation_options(arguments),
    )
    cache_mb = check_number("--cache-ram", arguments.cache_ram, int, 0, math.inf)
    server = Server(settings)
    if not (is_loopback(settings.host) or settings.api_keys):
        note(f"warning: anyone who can reach {settings.host} can use this server. Set --api-key.")

    def load() -> visum.Model:
        model = flags.load_model(arguments, parallel=settings.parallel, cache_mb=cache_mb)
        model.stream("Hello", **settings.defaults).close()  # a flag that this model cannot honour fails now
        return model

    def ready() -> None:
        listing = server.service.listing()
        note(f"serving {', '.join(listed.name for listed in listing)} at {server.url}")
        if budget and not arguments.quiet:
            sizes = ", ".join(f"{listed.name} {listed.memory_bytes >> 20:,}" for listed in listing)
            note(f"models load at their first use, and share {budget >> 20:,} MiB: {sizes}")

    try:
        with logging_to_stderr(quiet=arguments.quiet):
            if alone:
                server.serve_model(load, ready)
            else:
                server.serve_models(lambda: _offers(arguments, settings, cache_mb), ready)
    except KeyboardInterrupt:
        if server.service.has_threads:
            os._exit(INTERRUPTED)
        raise
    if server.service.has_threads:
        os._exit(0)  # they are inside a library, which may abort if Python is taken apart under it


def _check_scope(arguments: argparse.Namespace, alone: bool) -> None:
    for name in _FOR_SEVERAL if alone else _FOR_THE_FIRST if arguments.model is None else ():
        if getattr(arguments, name) is not None:
            scope = (
                "models that load on demand. Name the model with --add-model" if alone else "the model of -m. Add -m"
            )
            raise visum.RequestError(f"--{name.replace('_', '-')} is for {scope}, or leave it out.")


def _offers(arguments: argparse.Namespace, settings: "Settings", cache_mb: int) -> "list[Offer]":
    from visum.api.loading import check_and_open_backends
    from visum.server.offers import Offering, Wanted

    wanted = [Wanted(name, model) for name, model in arguments.add_model]
    if arguments.model is not None:
        changes = {name: value for name, value in flags.load_settings(arguments).items() if name in _CHANGES}
        wanted.insert(0, Wanted(arguments.alias, arguments.model, arguments.mmproj, changes))
    how = arguments.backend, arguments.precision, arguments.threads, arguments.device, arguments.kv_cache
    offering = Offering(
        settings=settings,
        backends=check_and_open_backends(*how),
        threads=arguments.threads,
        context=arguments.context,
        cache_mb=cache_mb,
        progress=sys.stderr.isatty(),
        note=note,
    )
    offers = offering.named(wanted) if wanted else offering.on_this_machine()
    gc.collect()
    gc.freeze()  # closing a model collects garbage, and all answers pause while that walks the libraries' objects
    return offers


def _named_model(text: str) -> tuple[str, str]:
    name, _, model = text.partition("=")
    if not (model and re.fullmatch(r"\w[\w.:/@+-]{0,199}", name)):
        example = "as in small=HuggingFaceTB/SmolVLM-256M-Instruct. A name has letters, digits and _.:/@+-"
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=MODEL, {example}")
    return name, model


def _listed(text: str) -> list[str]:
    return [word.strip() for word in text.split(",") if word.strip()]


def _keys(text: str | None) -> tuple[str, ...]:
    """An unset shell variable must not open the server."""
    if text is not None and not _listed(text):
        raise visum.RequestError("the API key is empty. Give one, or leave out --api-key and VISUM_API_KEY.")
    return tuple(_listed(text or ""))


def _origin(text: str) -> str:
    """As a browser sends it: lower case, with no path and no default port."""
    origin = re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", text.lower().rstrip("/"))
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s*]+", origin):
        raise visum.RequestError(f"--cors-origins: {text!r} is not an origin. Write it as http://localhost:3000.")
    return origin
