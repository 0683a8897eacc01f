"""What the book gains where its repository is known: links to it, and a way into Colab."""

import os
import re
from dataclasses import dataclass
from urllib.parse import urljoin

import nbformat
from nbformat import NotebookNode

# Colab opens a notebook only from a branch, so the Book workflow pushes the downloads to this one.
COLAB_BRANCH = "colab"

_SET_UP = """\
# Run this first. Where they are missing, as in Colab, it fetches cllib and the book's stored runs.
from importlib.util import find_spec
from pathlib import Path

installed = find_spec("cllib")
if not installed or not installed.origin:  # a mere folder of that name has no origin
    %pip install --quiet "cllib[notebooks] @ git+{url}@{commit}"

if not any((folder / "_toc.yml").exists() for folder in (Path.cwd(), *Path.cwd().parents)):
    from cllib.book.cli import main as cllib_command

    if not Path("cllib-book").exists():
        cllib_command(["init", "cllib-book"])
    %cd cllib-book"""
_RELATIVE_LINK = re.compile(r"(?<=\]\()[\w./-]+\.(?:md|ipynb|py)(?=[#)])")


@dataclass(frozen=True)
class Repository:
    url: str
    commit: str

    @classmethod
    def find(cls) -> Repository | None:
        """Only a GitHub workflow knows it."""
        if not (name := os.environ.get("GITHUB_REPOSITORY")):
            return None
        server = os.environ.get("GITHUB_SERVER_URL", "https://github.com")
        return cls(f"{server}/{name}", os.environ.get("GITHUB_SHA", "main"))

    def add_buttons(self, config: dict[str, dict[str, object]]) -> None:
        config["repository"] = {"url": self.url, "branch": COLAB_BRANCH}
        config["launch_buttons"] = {"colab_url": "https://colab.research.google.com"}
        config["html"]["use_repository_button"] = True

    def make_standalone(self, notebook: NotebookNode) -> None:
        """Let a notebook run, and its links work, with no other file beside it."""
        for cell in notebook.cells:
            if cell.cell_type == "markdown":
                cell.source = self._absolute(cell.source)
            for output in cell.get("outputs", ()):
                if text := output.get("data", {}).get("text/markdown"):
                    output.data["text/markdown"] = self._absolute(text)
        set_up = _SET_UP.format(url=self.url, commit=self.commit)
        notebook.cells.insert(1, nbformat.v4.new_code_cell(set_up))  # below the title

    def _absolute(self, markdown: str) -> str:
        folder = f"{self.url}/blob/{self.commit}/notebooks/"
        return _RELATIVE_LINK.sub(lambda link: urljoin(folder, link[0]), markdown)
