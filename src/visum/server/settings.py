"""What the operator chooses, and the fixed limits."""

from dataclasses import dataclass, field
from pathlib import Path

from visum.engine.options import Options

LARGEST_BODY = 64 << 20  # bytes of one request, with the files and downloads that it names
ALL_BODIES = 512 << 20  # the same, of all the requests that are running or waiting
MOST_JSON_VALUES = 1_000_000  # each becomes a Python object
JSON_VALUE_BYTES = 200  # about what one then takes
UPLOAD_SECONDS = 120
STALL_SECONDS = 30  # for a client that sends or reads nothing when it should
MOST_PICTURES = 64  # in one request; a page is a picture
MOST_PIXELS = 250_000_000  # of those together
FEW_PIXELS = 16_000_000  # a request with more shares MOST_PIXELS with the others that are being decoded
DECODE_SECONDS = 120  # for all of a request's pictures and pages
LARGEST_DOWNLOAD = 10 << 20
DOWNLOAD_SECONDS = 10  # for all of a request's downloads
MOST_REDIRECTS = 5
COMPILE_SECONDS = 5  # for a schema or grammar
KEEP_ALIVE_SECONDS = 30


@dataclass(frozen=True, kw_only=True)
class Settings:
    host: str = "127.0.0.1"
    port: int = 8080
    alias: str | None = None
    parallel: int = 4
    queue: int = 64
    api_keys: tuple[str, ...] = ()
    origins: tuple[str, ...] = ()
    media_path: Path | None = None
    media_urls: bool = False
    shutdown_seconds: float = 30
    memory_bytes: int | None = None  # for all loaded models together
    idle_seconds: float = 300
    defaults: Options = field(default_factory=Options)
