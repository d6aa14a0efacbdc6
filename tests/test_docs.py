"""Every Python snippet in the README and the docs runs, and so do the tutorial's commands."""

import re
import shlex

import pytest

from .processes import PROJECT, finish, start

pytestmark = pytest.mark.compiler
PAGES = [PROJECT / "README.md", *sorted((PROJECT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if "```python" in page.read_text() and page.stem != "tutorial"],
    ids=lambda page: page.name,
)
def test_snippets(page, tmp_path):
    script = tmp_path / "snippets.py"
    script.write_text("\n".join(code for language, code in blocks(page) if language == "python"))
    finish(start(script))


def test_tutorial(tmp_path, monkeypatch):
    """A Python block replaces the file that its first line names, and shell blocks run."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    programs = {
        "python": [],
        "halide-torch": ["-m", "halide_torch"],
        "pip": ["-m", "pip"],
    }
    printed = ""
    for language, code in blocks(PROJECT / "docs" / "tutorial.md"):
        if language == "python":
            (tmp_path / code.split()[1]).write_text(code)
        elif language == "sh":
            for program, *arguments in map(shlex.split, code.splitlines()):
                if program == "pip":
                    (wheel,) = tmp_path.glob(arguments.pop())
                    arguments += ["--no-deps", "--no-index", "--target=site", wheel]
                printed += finish(start(*programs[program], *arguments))
    assert printed.count("reference  ok") == 2
    assert "loss" in printed


def test_links_resolve():
    for page in [*PAGES, PROJECT / "CONTRIBUTING.md"]:
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
