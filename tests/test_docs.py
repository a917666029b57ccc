"""The manual's examples run."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/ads.md",
        "docs/privacy.md",
        "docs/federated.md",
        "docs/gboard.md",
        "docs/apps.md",
        "docs/personalized.md",
    ],
)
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
    blocks = re.findall(r"```(sh|python)\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    assert blocks
    for language, code in blocks:
        if language == "python":
            exec(code, {})
        for line in code.splitlines():
            if language == "sh" and line.startswith("dpads "):
                cli(*shlex.split(line, comments=True)[1:])


def test_the_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("datasets/*.md")]:
        for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text("utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
