"""One module for each decoder, tower and projector: its table of keys, its tensor names and its forward pass."""
