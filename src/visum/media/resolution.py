"""The resolution at which PDF pages are drawn."""

from numbers import Real

from visum.errors import RequestError

MAX_DPI = 2400
FITTED_PIXELS = 50_000_000  # an A0 sheet has 32 million at the default resolution


class PreferredDpi(float):
    """A resolution that the user did not choose. It is lowered for a page that would exceed FITTED_PIXELS."""


DEFAULT_DPI: float = PreferredDpi(144)


def check_dpi(dpi: float) -> None:
    if isinstance(dpi, bool) or not isinstance(dpi, Real) or not 1 <= float(dpi) <= MAX_DPI:
        raise RequestError(f"dpi is {dpi!r}. Give a number from 1 to {MAX_DPI}; the default is {DEFAULT_DPI:g}.")
