"""Runs the examples in the README and the library's pages. They hold their own assertions."""

import re
import runpy
from pathlib import Path

import pytest

import scaled_training as st
from scaled_training.transform.registry import RULES

ROOT = Path(__file__).parents[1]


def run_examples(page):
    blocks = re.findall(r"(?s)```python\n(.*?)```", (ROOT / page).read_text())
    assert blocks
    names = {"__name__": "example"}
    for block in blocks:
        exec(compile(block, page, "exec", dont_inherit=True), names)
    return names


def test_the_readme_example_learns():
    names = run_examples("README.md")
    assert names["loss"] < 0.02
    assert names["state"].params["layers_0"]["kernel"].dtype == "float32"
    assert names["state"].opt_state.inner_state[0].mu["layers_0"]["kernel"].dtype == "bfloat16"


@pytest.mark.parametrize("page", ["your-trainer", "your-loop", "states", "operators", "policies", "sharding"])
def test_a_pages_examples_run(page, capsys):
    run_examples(f"docs/{page}.md")
    assert not page.startswith("your-") or "Verdict: accurate" in capsys.readouterr().out
    RULES.pop("flip", None)


@pytest.mark.parametrize("page", ["docs/design.md", "docs/report.md"])
def test_a_page_shows_what_its_example_prints(page, capsys):
    run_examples(page)
    assert f"```text\n{capsys.readouterr().out}```" in (ROOT / page).read_text()


def test_the_api_page_is_current():
    page = runpy.run_path(str(ROOT / "docs/make_api.py"))["page"]()
    assert page == (ROOT / "docs/api.md").read_text(), "Run `python docs/make_api.py`."
    assert all(f"`st.{name}" in page for name in set(st.__all__) - {"nn", "nnx", "optim", "tree"})


def test_the_version_is_the_changelogs():
    (version,) = re.findall(r"(?m)^version = (.*)", (ROOT / "setup.cfg").read_text())
    assert re.findall(r"(?m)^## (.*)", (ROOT / "CHANGELOG.md").read_text())[0] == version


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings]
