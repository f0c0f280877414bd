import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in PAGES:
        for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.relative_to(ROOT)}: {link}")
    assert broken == []


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []


@pytest.mark.parametrize("name", ["docs/architecture.md", "docs/guides/contributing.md"])
def test_the_source_files_that_a_page_names_exist(name):
    paths = re.findall(r"`([\w.]+/[\w/.]*)`", prose(ROOT / name))
    assert paths
    assert [path for path in paths if not ((ROOT / path).exists() or (ROOT / "coral_mcp" / path).exists())] == []


def test_the_generated_pages_are_current():
    for name, text in runpy.run_path(str(ROOT / "scripts/reference"))["pages"]().items():
        assert (ROOT / "docs/reference" / name).read_text() == text, "Run scripts/reference"
