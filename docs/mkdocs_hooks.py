"""MkDocs hooks that give the built manual the layout of the repository.

The pages link to examples, manifests and the changelog by relative paths, which work on GitHub.
With those files in the site too, the same links work there, and MkDocs checks them.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parent.parent


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Keep the theme's files, and add what `extra.published` names, with a page for each folder."""
    site = Files([file for file in files if file.src_dir != config.docs_dir])
    for path in sorted(path for each in config.extra["published"] for path in ROOT.glob(each)):
        name = path.relative_to(ROOT).as_posix()
        if _is_hidden(path):
            continue
        if path.is_file():
            site.append(File(name, str(ROOT), config.site_dir, config.use_directory_urls))
        else:
            unlisted = InclusionLevel.NOT_IN_NAV
            page = _listing(path)
            site.append(
                File.generated(config, f"{name}/index.md", content=page, inclusion=unlisted)
            )
    return site


def on_page_markdown(markdown: str, page: Page, files: Files, **_: object) -> str:
    """Point each link to a folder at that folder's page, since MkDocs can only link to files."""

    def to_page(link: re.Match[str]) -> str:
        index = posixpath.join(link[1], "index.md")
        from_root = posixpath.normpath(posixpath.join(page.file.src_uri, "..", index))
        return f"]({index})" if from_root in files.src_uris else link[0]

    return re.sub(r"\]\(([^)]+)\)", to_page, markdown)


def _listing(folder: Path) -> str:
    names = sorted(path.name for path in folder.iterdir() if not _is_hidden(path))
    return f"# {folder.relative_to(ROOT)}\n\n" + "".join(f"- [{name}]({name})\n" for name in names)


def _is_hidden(path: Path) -> bool:
    return any(part.startswith((".", "__")) for part in path.relative_to(ROOT).parts)
