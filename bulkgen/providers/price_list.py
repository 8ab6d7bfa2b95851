"""Fetches the prices that a provider publishes in its list of models."""

import asyncio
from typing import Annotated, Any

import msgspec
from msgspec import Struct

from bulkgen.config.settings import Price
from bulkgen.providers.connection import NETWORK_ERRORS, BodyTooLargeError, Connection, read_body
from bulkgen.providers.endpoints import Credentials
from bulkgen.providers.parsing import MAX_NUMBER
from bulkgen.providers.profiles import build_url

TIMEOUT_S = 5.0
MAX_LIST_BYTES = 16 << 20

_Rate = Annotated[float, msgspec.Meta(ge=0, lt=MAX_NUMBER)]


class _Pricing(Struct):
    prompt_per_million_usd: _Rate
    completion_per_million_usd: _Rate


class _Model(Struct):
    id: str
    pricing: _Pricing


class _ModelList(Struct):
    data: list[Any]


async def fetch_price_list(credentials: Credentials) -> dict[str, Price]:
    """Return the price of each listed model. The result is empty if the list cannot be fetched or read."""
    connection = Connection(credentials, TIMEOUT_S)
    url = build_url(credentials.profile, "/models")
    try:
        async with (
            connection.session as session,
            asyncio.timeout(TIMEOUT_S),
            # The list needs no key, but a gateway in front of it may need the job's own headers.
            session.get(url, headers=credentials.headers, allow_redirects=False, raise_for_status=True) as response,
        ):
            models = msgspec.json.decode(await read_body(response.content, MAX_LIST_BYTES), type=_ModelList).data
    except (*NETWORK_ERRORS, BodyTooLargeError, msgspec.DecodeError, UnicodeError, RecursionError):
        return {}
    prices = {}
    for entry in models:
        try:
            model = msgspec.convert(entry, _Model, strict=False)
        except msgspec.ValidationError:
            continue
        input_rate = model.pricing.prompt_per_million_usd
        prices[model.id] = Price(input_rate, model.pricing.completion_per_million_usd, input_rate)
    return prices
