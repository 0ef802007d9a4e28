"""Writes the parts of the manual that are made from the code or from another page. `make docs` runs this."""

from docs.scripts import api_page, commands_page, notebook, settings_page
from docs.scripts.samples import ROOT

GENERATED = {
    "docs/reference/api.md": api_page.render,
    "docs/reference/commands.md": commands_page.render,
    "docs/reference/settings.md": settings_page.render,
    "docs/getting-started/tutorial.ipynb": notebook.render,
}

if __name__ == "__main__":
    for path, render in GENERATED.items():
        (ROOT / path).write_text(render())
