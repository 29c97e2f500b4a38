"""One module for each model family: its settings, tensor names, preprocessing and token layout."""
