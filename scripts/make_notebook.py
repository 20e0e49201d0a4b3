"""Make tutorial.ipynb from tutorial.md, which is the tutorial's only source.

python scripts/make_notebook.py
"""

import base64
import json
import re
from pathlib import Path
from typing import Any

DOCS = Path(__file__).parent.parent / "docs"
# A block of code, and what the page shows right under it: printed text, an image, or nothing.
BLOCK = re.compile(
    r"```python\n(?P<code>.*?)\n```\n"
    r"(\n```text\n(?P<printed>.*?)```\n|\n!\[(?P<caption>[^]]*)\]\((?P<image>[^)]*)\)\n)?",
    re.DOTALL,
)


def split_lines(text: str) -> list[str]:
    return text.splitlines(keepends=True)


def build_text_cell(text: str) -> dict[str, Any]:
    return dict(cell_type="markdown", metadata={}, source=split_lines(text.strip()))


def build_code_cell(block: re.Match[str]) -> dict[str, Any]:
    """Build a code cell whose stored output is the one that the page shows."""
    outputs: list[dict[str, Any]] = []
    if block["printed"]:
        outputs.append(
            dict(output_type="stream", name="stdout", text=split_lines(block["printed"]))
        )
    if block["image"]:
        png = (DOCS / block["image"]).read_bytes()
        mime_bundle = {"image/png": base64.b64encode(png).decode(), "text/plain": block["caption"]}
        outputs.append(dict(output_type="display_data", metadata={}, data=mime_bundle))
    source = split_lines(block["code"])
    return dict(cell_type="code", execution_count=None, metadata={}, source=source, outputs=outputs)


def build_notebook() -> str:
    """Return the content of tutorial.ipynb."""
    page = (DOCS / "tutorial.md").read_text("utf-8")
    cells = []
    position = 0
    for block in BLOCK.finditer(page):
        cells.append(build_text_cell(page[position : block.start()]))
        cells.append(build_code_cell(block))
        position = block.end()
    cells.append(build_text_cell(page[position:]))
    cells = [cell for cell in cells if cell["source"]]
    kernel = dict(name="python3", display_name="Python 3", language="python")
    content = dict(cells=cells, metadata=dict(kernelspec=kernel), nbformat=4, nbformat_minor=4)
    return json.dumps(content, indent=1, ensure_ascii=False) + "\n"


if __name__ == "__main__":
    (DOCS / "tutorial.ipynb").write_text(build_notebook(), "utf-8", newline="\n")
