"""Where a page may be written."""

from bulkgen.errors import JobError
from bulkgen.io.formats import FORMATS
from bulkgen.io.storage import storage_for

# A page is never meant to replace a file of these kinds: the arguments were mixed up.
NOT_PAGES = (".toml", ".py", ".journal", ".md", *FORMATS)


def require_page_name(file: str) -> None:
    if file.rstrip("/").lower().endswith(NOT_PAGES):
        raise JobError(f"{file} would be replaced by a web page. Give it a name that ends in .html.")


def write_page(file: str, html: str) -> None:
    with storage_for(file).replacing() as draft:
        draft.write_text(html, "utf-8")
