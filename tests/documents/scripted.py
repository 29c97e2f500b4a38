"""PDFs for the tests, and a model whose answers are written in advance."""

import threading
from pathlib import Path

import tiny

import visum
from visum.cli import main

PARAGRAPH = "The ferry made more crossings this spring than in any season since the new pier opened."


def save_pdf(path, *pages):
    """Each page is its lines of text. Page n is 200 + n points wide, by which the scripted model knows it."""
    objects = ["<< /Type /Catalog /Pages 2 0 R >>", "", "<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica >>"]
    for number, lines in enumerate(pages, 1):
        drawing = "BT /F 4 Tf 8 TL 10 240 Td " + " ".join(f"({line}) '" for line in lines) + " ET"
        objects.append(f"<< /Length {len(drawing)} >>\nstream\n{drawing}\nendstream")
        objects.append(
            f"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 {200 + number} 250] /Contents {len(objects)} 0 R "
            "/Resources << /Font << /F 3 0 R >> >> >>"
        )
    kids = " ".join(f"{5 + 2 * index} 0 R" for index in range(len(pages)))
    objects[1] = f"<< /Type /Pages /Kids [{kids}] /Count {len(pages)} >>"
    body, index = "%PDF-1.4\n", f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, content in enumerate(objects, 1):
        index += f"{len(body):010} 00000 n \n"
        body += f"{number} 0 obj\n{content}\nendobj\n"
    trailer = f"trailer\n<< /Size {len(objects) + 1} /Root 1 0 R >>\nstartxref\n{len(body)}\n%%EOF\n"
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes((body + index + trailer).encode())


def tag(name, content="", box=(10, 10, 490, 40)):
    return f"<{name}>{''.join(f'<loc_{step}>' for step in box)}{content}</{name}>"


def doctags(*elements):
    return "<doctag>" + "\n".join(elements) + "\n"


class Script:
    """Takes the place of `Model.stream`. A page's answers, each a text or a text and a reason, come in turn."""

    def __init__(self):
        self.answers, self.asked = {}, []
        self._lock = threading.Lock()

    def stream(self, prompt, system=None, draft=(), **options):
        page = prompt[0].shape[1] // 2 - 200
        return ScriptedStream(lambda: self._answer(page, prompt[1:], options))

    def _answer(self, page, prompt, options):
        with self._lock:
            turns = self.answers.get(page, [doctags(tag("text", f"Page {page}."))])
            turn = turns[min(self.pages_asked.count(page), len(turns) - 1)]
            self.asked.append((page, prompt, options))
        turn = turn() if callable(turn) else turn
        text, reason = (turn, "stop") if isinstance(turn, str) else turn
        return visum.Answer(text, reason, [1, 2], 1, 0, [3], [-0.5], 1, {"decode": "script"}, {"decode_ms": 1.0})

    @property
    def pages_asked(self):
        return [page for page, *_ in self.asked]


class ScriptedStream:
    def __init__(self, result):
        self.result = result

    def close(self):
        pass


def words(*more):
    return ["read", "-m", str(tiny.checkpoint("smolvlm")), "-t", "1", *map(str, more)]


def read(*more):
    return main(words(*more))
