"""The manual's examples run, and its links and the source's references to it lead somewhere."""

import os
import re

import manual
import pytest

import fastinf
from fastinf.policies import base

DOCS = manual.ROOT / "docs"


def runs_fused(names):
    found = fastinf.explain(names["model"])
    return found.replaced_layers > 0 and found.fallback_calls == 0


# What each page's examples must leave behind. Those of the other pages have their own tests.
OUTCOMES = {
    "usage.md": runs_fused,
    "adapters.md": lambda names: runs_fused(names) and len(names["answers"]) == 2,
    "checkpoints.md": runs_fused,
    "contributing.md": lambda names: "Starcoder2" in fastinf.policies.families(),
    "engine.md": lambda names: names["logits"].shape == (2, 6400),
    "migration.md": lambda names: fastinf.explain(names["engine"]).native_generations == 1,
    "ops.md": lambda names: names["out"].isfinite().all() and names["cached"] == [21, 4],
    "quantization.md": lambda names: "int4" in str(fastinf.explain(names["model"])),
    "speculation.md": lambda names: fastinf.explain(names["model"]).native_generations == 2,
}


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    return manual.write_stand_in(tmp_path_factory.mktemp("model"))


def test_every_page_with_examples_is_run():
    pages = {os.path.relpath(page, DOCS) for page in manual.PAGES if manual.examples(page)}
    assert pages == {*OUTCOMES, "../README.md", "parallelism.md", "server.md", "internals/ptx.md"}


@pytest.mark.parametrize("page", OUTCOMES)
def test_examples(page, stand_in, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(base, "_REGISTRY", base.policies())
    blocks = [block for block in manual.examples(DOCS / page) if "tp_size" not in block]
    assert OUTCOMES[page](manual.run(blocks, stand_in))


@pytest.mark.simulated
def test_the_example_of_a_trace():
    [launch] = manual.run(manual.examples(DOCS / "internals/ptx.md"))["launches"]
    assert (launch.name, launch.watched_bytes) == ("gemv", [32 * 64 * 4])


@pytest.mark.hub
def test_the_readme_s_example_on_its_own_model():
    names = manual.run(manual.examples(manual.ROOT / "README.md"))
    assert runs_fused(names)
    assert fastinf.explain(names["model"]).native_generations == 1


def resolves(link, page):
    """Whether the file exists, and has a heading for the link's anchor if there is one."""
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    if not (anchor and target.exists()):
        return target.exists()
    headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
    return anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def links(page):
    return re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text(encoding="utf-8"))


def test_links():
    broken = [(p.name, link) for p in manual.PAGES for link in links(p) if not resolves(link, p)]
    assert not broken


def test_every_page_is_in_a_table_of_contents():
    tables = (manual.ROOT / "README.md", DOCS / "internals" / "README.md")
    listed = {(table.parent / link).resolve() for table in tables for link in links(table)}
    assert {page.resolve() for page in manual.PAGES[1:]} <= listed


def test_the_pages_that_the_source_names_exist():
    folders = (".ci", ".github", "benchmarks", "ci", "cmake", "csrc", "python", "tests")
    files = [*manual.ROOT.iterdir(), *(p for f in folders for p in (manual.ROOT / f).rglob("*"))]
    named = {
        (file.name, link.decode())
        for file in files
        if file.is_file() and file.suffix not in (".pyc", ".so")
        for link in re.findall(rb"(?<![\w/])docs/[\w/-]+\.md(?:#[\w-]+)?", file.read_bytes())
    }
    assert named
    assert not [(file, link) for file, link in named if not resolves(link, manual.PAGES[0])]
