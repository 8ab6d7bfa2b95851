"""Fills in a page's template."""

import base64
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import jinja2

from bulkgen.cli.print_history import ending_of
from bulkgen.cli.print_summary import format_batch, format_endpoint
from bulkgen.output.pages.cards import PageData
from bulkgen.text import count_of, format_cost, format_seconds, format_usd, shorten


def render(template: str, packs: Iterable[PageData], **values: Any) -> str:
    files = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=files, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters.update(
        dollars=format_usd,
        number="{:,}".format,
        shorten=shorten,
        count_of=count_of,
        cost=format_cost,
        seconds=format_seconds,
        ending=ending_of,
        batch=format_batch,
        endpoint=format_endpoint,
    )
    encoded = [base64.b64encode(pack.data).decode() for pack in packs if pack.cards]
    return environment.get_template(template).render(
        packs=encoded, made_at=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC", **values
    )
