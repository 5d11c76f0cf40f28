"""Copy the manual into `build/pages`, with the README, the changelog and the other files that it links to.

Zensical builds the site from there. The pages' links are written for the repository, so that they work there too, and
are rewritten here for the site, in which the content of `docs/` and the other files share one root.
"""

import re
import shutil
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PAGES = ROOT / "build" / "pages"
RENAMED = {"README.md": "index.md"}
LINK = re.compile(r"(?<=\]\()(?!\w+:)[^)#\s]+")  # the path in a Markdown link that has no scheme such as https:


def address_of(path: Path) -> str:
    """Return where a file of the repository lies in the site."""
    name = path.relative_to(ROOT).as_posix()
    return RENAMED.get(name, name.removeprefix("docs/"))


def place_for(path: Path) -> Path:
    copy = PAGES / address_of(path)
    copy.parent.mkdir(parents=True, exist_ok=True)
    return copy


def copy_page(page: Path) -> None:
    """Copy a page and the files that it links to. Stop if one of those is missing."""
    way_to_root = "../" * address_of(page).count("/")

    def link_in_site(link: re.Match[str]) -> str:
        target = (page.parent / link[0]).resolve()
        if not target.is_file():
            raise SystemExit(f"{page.relative_to(ROOT)} links to {link[0]}, which is no file")
        if target.suffix != ".md":
            shutil.copyfile(target, place_for(target))
        return way_to_root + address_of(target)

    place_for(page).write_text(LINK.sub(link_in_site, page.read_text(encoding="utf-8")), encoding="utf-8")


if __name__ == "__main__":
    shutil.rmtree(PAGES, ignore_errors=True)
    for page in (ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/**/*.md")):
        copy_page(page)
