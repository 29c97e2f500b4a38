"""Tokenizers, chat templates and stop strings. Nothing here knows a model family."""
