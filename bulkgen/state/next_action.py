"""Says what a row does next with its latest reply.

`decide` chooses the stored reply from which a row continues. From there, a resumed row and a live one both follow
`next_action`, so resuming needs no rules of its own.
"""

from enum import Enum, auto
from typing import NamedTuple

from bulkgen.providers.errors import TRUNCATED, is_prompt_too_long
from bulkgen.records import (
    ESCALATED,
    ESCALATION,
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

TOO_MANY_TURNS_CODE = "too_many_turns"
# These failures are about what the model wrote, so another model may do better.
ESCALATING_CODES = (INVALID_OUTPUT, "refused", TRUNCATED.code, TOO_MANY_TURNS_CODE)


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
    is_escalated: bool = False,
) -> NextAction:
    """Return the next action for a reply, given the conversation that led to it and what has been done with it.

    `verdict` is what today's validators and judge say about the reply, or None if they have not been applied yet.
    `is_escalated` says that the reply is the second model's. A failure of the first goes on to `should_escalate`.
    """
    # Today's prompt did not start such a conversation, or its model has left the job.
    cannot_continue = is_from_kept_request or (is_escalated and not rules.escalation)
    if needs_another_turn and not cannot_continue:
        if conversation.turns + 1 >= rules.turns:
            return NextAction(Action.FAIL, error_code=TOO_MANY_TURNS_CODE)
        return NextAction(Action.SEND, TOOL_TURN) if has_tool_results else RUN_TOOLS
    if verdict is None:
        return NextAction(Action.SEND, FIRST_ANSWER) if needs_another_turn else VALIDATE
    if verdict.kind == PASSED:
        return DONE
    if verdict.kind == UNJUDGED:
        return NextAction(Action.SEND, JUDGE)
    if cannot_continue:
        return NextAction(Action.SEND, FIRST_ANSWER)
    if verdict.kind == ESCALATED:
        return NextAction(Action.SEND, ESCALATION)
    if conversation.repairs < rules.repairs:
        return NextAction(Action.SEND, REPAIR)
    return NextAction(Action.FAIL, error_code=INVALID_OUTPUT)


def should_escalate(rules: Rules, code: str, message: str) -> bool:
    """Return whether a permanent failure of the first model sends the row to the second, instead of failing it."""
    return bool(rules.escalation) and (code in ESCALATING_CODES or is_prompt_too_long(code, message))
