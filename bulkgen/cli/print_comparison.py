"""A comparison, in the terminal and as a page."""

from bulkgen.cli.terminal import Screen
from bulkgen.commands.compare import Comparison
from bulkgen.output.pages.cards import compress_cards
from bulkgen.output.pages.layout import render
from bulkgen.text import count_of, format_cost, format_seconds, format_usd


def print_comparison(screen: Screen, comparison: Comparison, page: str) -> None:
    for each in comparison.candidates:
        screen.say(each.name, colour="bold")
        pending = f", {each.pending:,} not answered" if each.pending else ""
        screen.field("  Passed", f"{each.ok:,} of {each.rows:,} ({each.ok / each.rows:.0%}){pending}", "dim")
        latency = "" if each.latency_s is None else f", {format_seconds(each.latency_s)} a row"
        screen.field("  Tokens", f"{each.prompt_tokens:,} in and {each.completion_tokens:,} out{latency}", "dim")
        whole = (
            ""
            if each.projected_cost_usd is None
            else f"; about {format_usd(each.projected_cost_usd)} for the whole job"
        )
        screen.field("  Cost", format_cost(each.cost_usd, each.unpriced_requests) + whole, "dim")
    sent = count_of(sum(each.requests for each in comparison.candidates), "request")
    screen.field("Sent", f"{sent}. A run of any of these reuses its answers.")
    screen.field("Page", page)


def comparison_page(comparison: Comparison) -> str:
    return render(
        "compare.html", [compress_cards(comparison.cards)], candidates=comparison.candidates, rows=len(comparison.cards)
    )
