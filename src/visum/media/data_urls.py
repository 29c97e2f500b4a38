"""Files that come as text."""

import base64


def from_base64(given: str) -> bytes:
    """Either alphabet, with or without padding, line breaks and percent escapes. Raises ValueError."""
    text = given.encode("ascii")
    if b"%" in text:  # `unquote` would make an object of each escape
        for character in b"+/= \t\r\n":
            for spelling in (b"%%%02X", b"%%%02x"):
                text = text.replace(spelling % character, bytes([character]))
    text = text.translate(None, b" \t\r\n").rstrip(b"=")
    return base64.b64decode(text + b"=" * (-len(text) % 4), b"-_", validate=True)
