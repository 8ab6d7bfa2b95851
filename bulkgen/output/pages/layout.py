"""Render a page from its template, and write it."""

import base64
from collections.abc import Iterable
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from bulkgen.io.storage import get_storage
from bulkgen.output.pages.cards import PageData
from bulkgen.results import format_batch, format_difference, format_ending, format_endpoint
from bulkgen.text import format_cost, format_count, format_seconds, format_usd, shorten

FOLDER = Path(__file__).parent
FILTERS: dict[str, Any] = {
    "batch": format_batch,
    "cost": format_cost,
    "difference": format_difference,
    "dollars": format_usd,
    "ending": format_ending,
    "endpoint": format_endpoint,
    "number": "{:,}".format,
    "percent": "{:.1%}".format,
    "quantity": format_count,
    "seconds": format_seconds,
    "shorten": shorten,
}


def write_page(file: str, template: str, card_groups: Iterable[PageData], /, **variables: Any) -> None:
    """Render one of this folder's templates with these cards and variables, and replace the file with the result."""
    environment = _load_environment()
    html = environment.get_template(template).render(
        encoded_cards=[base64.b64encode(group.compressed).decode() for group in card_groups if group.card_count],
        created_at=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        read_source=lambda name: (FOLDER / name).read_text("utf-8"),
        **variables,
    )
    with get_storage(file).replace() as temporary_path:
        temporary_path.write_text(html, "utf-8")


@cache
def _load_environment() -> jinja2.Environment:
    """Return the one environment for all pages, so that each template is compiled only once."""
    loader = jinja2.FileSystemLoader(FOLDER)
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters.update(FILTERS)
    return environment
