"""`visum serve`."""

import argparse
import math
import os
import re
from importlib.util import find_spec
from pathlib import Path

import visum
from visum.cli import flags
from visum.cli.terminal import INTERRUPTED, note

_EXTRA = ("fastapi", "httpx", "prometheus_client", "uvicorn")


def configure(parser: argparse.ArgumentParser) -> None:
    flags.add_model_flags(parser)
    add = parser.add_argument_group("server").add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1, this machine only)")
    add("--port", type=int, default=8080, metavar="N", help="0 takes a free one (default: 8080)")
    add("-a", "--alias", metavar="NAME", help="the model's name in replies")
    add("-np", "--parallel", type=int, default=4, metavar="N", help="answers that run at once (default: 4)")
    add("--queue", type=int, default=64, metavar="N", help="requests that may wait; more get a 429 (default: 64)")
    cache = "MiB for encoded pictures and prompt states (default: 1024)"
    add("-cram", "--cache-ram", type=int, default=1024, metavar="N", help=cache)
    keys = "require one of these keys, separated by commas (default: $VISUM_API_KEY)"
    add("--api-key", metavar="KEYS", help=keys)
    add("--cors-origins", default="", metavar="ORIGINS", help="web pages that may call it, separated by commas, or *")
    add("--media-path", type=Path, metavar="FOLDER", help="allow file:// pictures from this folder")
    add("--media-urls", action="store_true", help="allow http(s) pictures from public addresses")
    grace = "how long answers may go on after SIGTERM (default: 30)"
    add("--shutdown-timeout", type=float, default=30, metavar="SECONDS", help=grace)
    flags.add_generation_flags(parser)


def execute(arguments: argparse.Namespace) -> None:
    if not all(map(find_spec, _EXTRA)):
        raise visum.Error('the server needs the serve extra. In visum\'s folder, run: pip install ".[serve]"')
    from visum.engine.options import check_number
    from visum.server.guard import is_loopback
    from visum.server.running import Server
    from visum.server.settings import Settings

    if arguments.media_path and not arguments.media_path.is_dir():
        raise visum.RequestError(f"--media-path {arguments.media_path} is not a folder. Check the path.")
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

    try:
        server.serve_model(load, lambda: note(f"serving {server.service.find(None).name} at {server.url}"))
    except KeyboardInterrupt:
        if server.service.threads:
            os._exit(INTERRUPTED)
        raise
    if server.service.threads:
        os._exit(0)  # they are inside a library, which may abort if Python is taken apart under it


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
