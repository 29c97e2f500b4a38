"""`python -m visum`."""

import sys

from visum.cli import main

sys.exit(main())
