"""One vision tower and one decoder, with options, recorded as programs."""
