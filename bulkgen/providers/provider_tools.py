"""Tools that the provider runs by itself within one request, such as a web search."""

from typing import Any, NamedTuple

from bulkgen.providers.parsing import parse_count
from bulkgen.providers.reply import CONTENT_BLOCKS_KEY
from bulkgen.records import Json

# A tool that sets no `max_uses` is assumed to be used at most this often in one request.
ASSUMED_MAX_USES = 10
# The types of the tools whose calls come back to the caller.
CALLER_TOOL_TYPES = (None, "function", "custom")


class ProviderToolUses(NamedTuple):
    """How often a request lets the provider run tools."""

    total: int = 0
    web_searches: int = 0
    # The most prompt tokens that the results can add to the bill, once the model is known.
    result_tokens: int = 0


NO_USES = ProviderToolUses()


def count_allowed_uses(params: Json) -> ProviderToolUses:
    """Return the most uses that a request with these params allows."""
    if not params:
        return NO_USES
    web_searches = int("web_search_options" in params)
    total = web_searches + (ASSUMED_MAX_USES if params.get("mcp_servers") else 0)
    for tool in params.get("tools") or ():
        if isinstance(tool, dict) and tool.get("type") not in CALLER_TOOL_TYPES:
            uses = parse_count(tool.get("max_uses")) or ASSUMED_MAX_USES
            total += uses
            if "web_search" in str(tool["type"]):
                web_searches += uses
    return ProviderToolUses(total, web_searches)


def parse_web_searches(raw_usage: Any) -> int | None:
    """Return the number of searches that a response's `usage` reports, or None if it has no such figure."""
    counts = raw_usage.get("server_tool_use") if isinstance(raw_usage, dict) else None
    return parse_count(counts.get("web_search_requests")) if isinstance(counts, dict) else None


def find_answer_start(blocks: list[Json]) -> int:
    """Return the index after the last use or result of a provider's tool, or 0. Any earlier text is only commentary."""
    for index in range(len(blocks), 0, -1):
        if str(blocks[index - 1].get("type")).endswith(("_tool_use", "_tool_result")):
            return index
    return 0


def is_paused_turn(message: Json) -> bool:
    """Return whether the provider paused this reply between its tools. It continues when the reply is sent back."""
    return CONTENT_BLOCKS_KEY in message and not message.get("tool_calls")
