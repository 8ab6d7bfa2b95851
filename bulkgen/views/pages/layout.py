"""Fills in a page's template."""

import base64
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import jinja2

from bulkgen.commands.cards import Pack
from bulkgen.text import count_of, dollars, shorten, spell_cost
from bulkgen.views.history import ending_of
from bulkgen.views.summary import spell_batch, spell_endpoint
from bulkgen.views.terminal import spell_seconds


def render(template: str, packs: Iterable[Pack], **values: Any) -> str:
    files = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=files, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters.update(
        dollars=dollars,
        number="{:,}".format,
        shorten=shorten,
        count_of=count_of,
        cost=spell_cost,
        seconds=spell_seconds,
        ending=ending_of,
        batch=spell_batch,
        endpoint=spell_endpoint,
    )
    encoded = [base64.b64encode(pack.data).decode() for pack in packs if pack.cards]
    return environment.get_template(template).render(
        packs=encoded, made_at=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC", **values
    )
