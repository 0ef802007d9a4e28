"""Makes the tutorial's notebook from its Markdown page."""

import re

import nbformat
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

from docs.scripts.samples import TUTORIAL, Sample, split_page

KERNEL = {"name": "python3", "display_name": "Python 3", "language": "python"}

_LINK_TO_NOTEBOOK = re.compile(r"^.*\(tutorial\.ipynb\).*$", re.MULTILINE)
_NOTE = (
    "In this notebook, running a cell saves its file or runs its commands, in the notebook's own folder. "
    "Start Jupyter from the Python environment that you installed Onward in."
)


def render() -> str:
    """Returns the notebook as JSON, without outputs."""
    cells = []
    for part in split_page(TUTORIAL):
        if isinstance(part, Sample):
            cells.append(new_code_cell(_cell_source(part)))
        elif part.strip():
            cells.append(new_markdown_cell(_LINK_TO_NOTEBOOK.sub(_NOTE, part.strip())))
    for number, cell in enumerate(cells):
        cell.id = f"cell-{number}"  # A random id would change the file each time that it is written.
    return nbformat.writes(new_notebook(cells=cells, metadata={"kernelspec": KERNEL})) + "\n"


def _cell_source(sample: Sample) -> str:
    code = sample.code.strip()
    if sample.file_name:
        _, _, content = code.partition("\n")
        return f"%%writefile {sample.file_name}\n{content}"
    if sample.language == "sh":
        # Unlike a line that starts with "!", this stops the notebook if a command fails.
        return f"%%sh -e\n{code}"
    return code
