"""The blocks that architectures compose, over a builder that records them as a program."""
