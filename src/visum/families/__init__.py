"""One module for each model family: which architectures it joins, its preprocessing and its token layout."""
