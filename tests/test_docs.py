"""The manual's examples run."""

import json
import re
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest

import dpads

ROOT = Path(__file__).parents[1]


PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# The benchmarks take hours, and `console` blocks install packages or start servers.
RUNNABLE = [
    p for p in PAGES if re.search("```(sh|python)", p.read_text("utf-8")) and p.stem != "benchmarks"
]


def runs_here(code):
    """Python 3.11 has TFF and TF Privacy, and later ones have Keras 3."""
    lacking = "import keras" if sys.version_info < (3, 12) else 'tensorflow_federated|"tf-privacy"'
    return not re.search(lacking, code)


@pytest.mark.slow
@pytest.mark.parametrize("page", RUNNABLE, ids=lambda page: page.stem)
def test_the_examples_run(cli, page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "books").mkdir()
    (tmp_path / "books" / "one.txt").write_text("Thank you for your time. I would like to go.")
    posts = (json.dumps({"user": user, "text": "See you. Thank you."}) for user in range(50))
    (tmp_path / "posts.jsonl").write_text("\n".join(posts))
    digits = np.arange(200)
    np.savez(
        "digits.npz",
        images=np.zeros((200, 28, 28), np.uint8),
        labels=digits % 10,
        writer=digits // 10,
    )
    blocks = re.findall(r"```(sh|python)\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    assert blocks
    for language, code in blocks:
        if language == "python" and runs_here(code):
            exec(code, {})
        for line in code.splitlines():
            if language == "sh" and line.startswith("dpads "):
                cli(*shlex.split(line, comments=True)[1:])


def test_the_links_lead_somewhere():
    for page in [*PAGES, ROOT / "CONTRIBUTING.md", *ROOT.glob("datasets/*.md")]:
        prose = re.sub("```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
        for target in re.findall(r"\]\(([^)#:]+)[)#]", prose):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_the_api_page_names_all_that_is_public():
    from dpads import commands, deploy, federated

    page = (ROOT / "docs" / "api.md").read_text("utf-8")
    names = [*dpads.__all__, *federated.__all__, *deploy.__all__, *commands.main.commands]
    assert not [name for name in names if not re.search(f"`{name}[` ]", page)]
