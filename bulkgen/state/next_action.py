"""Says what a row does next with its latest reply.

`decide` chooses the stored reply from which a row continues. From there, a resumed row and a live one both follow
`next_action`, so resuming needs no rules of its own.
"""

from enum import Enum, auto
from typing import NamedTuple

from bulkgen.records import (
    FIRST_ANSWER,
    INVALID_OUTPUT,
    JUDGE,
    PASSED,
    REPAIR,
    TOOL_TURN,
    UNJUDGED,
    Conversation,
    Rules,
    Verdict,
)


class Action(Enum):
    """The things that can happen to a row which has a reply."""

    RUN_TOOLS = auto()
    VALIDATE = auto()
    SEND = auto()
    FAIL = auto()
    DONE = auto()


class NextAction(NamedTuple):
    """An action, with the purpose of the request that it sends or the code of its failure."""

    action: Action
    purpose: str = ""
    error_code: str = ""


RUN_TOOLS = NextAction(Action.RUN_TOOLS)
VALIDATE = NextAction(Action.VALIDATE)
DONE = NextAction(Action.DONE)


def next_action(
    rules: Rules,
    conversation: Conversation,
    *,
    needs_another_turn: bool,
    has_tool_results: bool,
    verdict: Verdict | None,
    is_from_kept_request: bool = False,
) -> NextAction:
    """Return the next action for a reply, given the conversation that led to it and what has been done with it.

    `verdict` is what today's validators and judge say about the reply, or None if they have not been applied yet.
    """
    if needs_another_turn:
        if conversation.turns + 1 >= rules.turns:
            return NextAction(Action.FAIL, error_code="too_many_turns")
        return NextAction(Action.SEND, TOOL_TURN) if has_tool_results else RUN_TOOLS
    if verdict is None:
        return VALIDATE
    if verdict.kind == PASSED:
        return DONE
    if verdict.kind == UNJUDGED:
        return NextAction(Action.SEND, JUDGE)
    if is_from_kept_request:  # A repair would continue a conversation that today's prompt did not start.
        return NextAction(Action.SEND, FIRST_ANSWER)
    if conversation.repairs < rules.repairs:
        return NextAction(Action.SEND, REPAIR)
    return NextAction(Action.FAIL, error_code=INVALID_OUTPUT)
