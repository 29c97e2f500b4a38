"""Requests, from a prompt to a streamed answer: scheduling, caches, sampling and decoding strategies."""
