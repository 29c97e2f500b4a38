"""`python -m visum`."""

import sys

from visum.cli import start

sys.exit(start())
