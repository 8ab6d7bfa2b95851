"""What a good reply amounts to: an answer, or calls for our tools."""

from typing import NamedTuple

from bulkgen.facts.row import ANSWER, TOOL_CALLS
from bulkgen.send.ticket import Ticket
from bulkgen.text import Json, shorten
from bulkgen.wire.reply import Fault, FaultKind


class Offer(NamedTuple):
    """As in `Outcome`."""

    offers: int
    needs_verdict: int = 0


class Offers:
    def __init__(self, own_tools: list[Json], *, has_rules: bool) -> None:
        self._own_tools, self._text_offer = own_tools, Offer(ANSWER, int(has_rules))

    def of(self, ticket: Ticket, message: Json | None) -> Offer:
        """`message` is there only if the reply calls tools. A call to a tool that has no function is the answer."""
        defined = ticket.request.params.get("tools")
        if message is None or not defined:
            return self._text_offer
        without_function = {function_of(tool).get("name") for tool in defined if tool not in self._own_tools}
        called = {function_of(call).get("name") for call in message.get("tool_calls") or ()}
        return Offer(TOOL_CALLS if self._own_tools and not called & without_function else ANSWER)

    def fault_in_calls(self, ticket: Ticket, message: Json) -> Fault | None:
        """In a tool loop, an unknown tool goes back to the model. Anywhere else it would pass for the answer."""
        offered = {function_of(tool).get("name") for tool in ticket.request.params.get("tools") or ()}
        strays = {function_of(call).get("name") for call in message.get("tool_calls") or ()} - offered
        if not strays or self.of(ticket, message).offers == TOOL_CALLS:
            return None
        names = shorten(", ".join(sorted(map(str, strays))), 200)
        return Fault(FaultKind.TRANSIENT, "bad_response", f"The model called a tool that was not offered: {names}.")


def function_of(tool: object) -> Json:
    function = tool.get("function") if isinstance(tool, dict) else None
    return function if isinstance(function, dict) and isinstance(function.get("name"), str) else {}
