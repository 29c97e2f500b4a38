"""File formats and where files are. Nothing here knows a model family."""
