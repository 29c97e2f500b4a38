"""One job over many pictures and pages. docs/batch.md describes both names."""

from visum.batch.answerer import Answerer
from visum.batch.runner import answer_files

__all__ = ["Answerer", "answer_files"]
