"""The code in the README and docs/ runs, and what they link to and list exists."""

import re
import shutil

import pytest

import aiotf
from tests.support import ROOT, run_python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CODE_BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)

# The blocks of a page share their names, and may await at the top level.
RUN_BLOCKS = """
    import ast, asyncio, inspect, os, sys
    os.chdir(sys.argv[1])
    names = {"__name__": "__main__"}
    loop = asyncio.new_event_loop()
    for block in sys.argv[2:]:
        result = eval(compile(block, "<docs>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True), names)
        if inspect.iscoroutine(result):
            loop.run_until_complete(result)
"""


@pytest.mark.parametrize("page", [p for p in PAGES if CODE_BLOCK.search(p.read_text("utf-8"))], ids=lambda p: p.name)
@pytest.mark.slow
def test_the_code_runs(page, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    run_python(RUN_BLOCKS, tmp_path, *CODE_BLOCK.findall(page.read_text("utf-8")))


@pytest.mark.everywhere
def test_the_first_example_is_a_whole_script():
    script = CODE_BLOCK.search(PAGES[0].read_text("utf-8"))[1]
    assert re.fullmatch(r"\[\d\]\s+", run_python(f"import os; os.chdir({str(ROOT)!r})\n{script}").stdout)


def test_every_link_leads_somewhere_and_the_readme_lists_every_page():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:|#)([^)#\s]+)", CODE_BLOCK.sub("", page.read_text("utf-8"))):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_the_reference_has_every_public_name():
    reference = (ROOT / "docs" / "api.md").read_text("utf-8")
    names = [*aiotf.__all__, *aiotf.errors.__all__]
    assert [name for name in names if not re.search(rf"`(await )?(aiotf\.)?{name}\b", reference)] == []
