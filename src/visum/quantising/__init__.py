"""Choosing and making the quantised types of a GGUF file."""
