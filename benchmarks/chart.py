"""Draw docs/performance.svg from the first table of docs/performance.md. Needs matplotlib."""

from itertools import dropwhile, takewhile
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parent.parent / "docs"


def main() -> None:
    lines = (DOCS / "performance.md").read_text(encoding="utf-8").splitlines()
    table = takewhile(lambda line: line.startswith("|"), dropwhile(lambda line: not line.startswith("|"), lines))
    _, _, *rows = ([cell.strip(" *") for cell in line.strip("|").split("|")] for line in table)
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "visum"}
    figure, panels = plt.subplots(1, 2, figsize=(9, 0.38 * len(rows) + 1), sharey=True, layout="constrained")
    for panel, title, column in zip(panels, ("First token", "Decode"), (2, 4), strict=True):
        ratios = [float(row[column].removesuffix("x")) for row in rows]
        colours = ["#1f6fb2" if row[1] == rows[0][1] else "#8fb8de" for row in rows]
        panel.bar_label(panel.barh([f"{row[0]} ({row[1]})" for row in rows], ratios, color=colours), fmt=" %.2fx")
        panel.axvline(1, color="black", linewidth=1)
        panel.set(title=f"{title} (llama.cpp = 1)", xlim=(0, max(ratios) * 1.2))
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.savefig(DOCS / "performance.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
