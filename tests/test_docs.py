"""Every Python example in the manual runs. The blocks of a page share their variables.

With `--download` they run as they are. Otherwise tiny random models stand in for the pretrained ones.
"""

import re
from pathlib import Path

import pytest
import torch
from harness import full
from stand_ins import stand_ins

import kvcompat

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
TESTED_ELSEWHERE = ("downstream.md", "scan-and-fix.md")


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def run(page):
    names = {}
    with torch.enable_grad():
        for example in examples(page):
            exec(compile(example, page.name, "exec"), names)
    return names


runnable = pytest.mark.parametrize(
    "page", [page for page in PAGES if examples(page) and page.name not in TESTED_ELSEWHERE], ids=lambda page: page.name
)


@full
@pytest.mark.slow
@runnable
def test_examples(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    if not request.config.getoption("--download"):
        stand_ins(tmp_path)
    assert any(isinstance(value, kvcompat.Cache) for value in run(page).values())


@full
@pytest.mark.download
def test_the_readme_answers_its_questions(capsys):
    run(ROOT / "README.md")
    answers = capsys.readouterr().out
    assert all(fact in answers for fact in ("1874", "41", "granite"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_the_reference_has_every_public_name():
    reference = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    assert [name for name in kvcompat.__all__ if f"`{name}" not in reference] == []
