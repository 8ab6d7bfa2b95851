"""Turns a reply into an attempt in the journal, whether or not any row still waits for it."""

from bulkgen.endpoint.endpoint import Endpoint
from bulkgen.endpoint.fallback import fell_back
from bulkgen.facts.attempt import Attempt
from bulkgen.facts.row import Outcome
from bulkgen.facts.rules import Rules
from bulkgen.journal.journal import Run
from bulkgen.journal.recorder import Recorder
from bulkgen.send.accounts import Accounts
from bulkgen.send.offers import Offers
from bulkgen.send.ticket import Ticket
from bulkgen.wire.finishes import TRUNCATED
from bulkgen.wire.reply import Reply


class Registrar:
    def __init__(self, accounts: Accounts, recorder: Recorder, offers: Offers, rules: Rules, run: Run) -> None:
        self._accounts, self._recorder, self._offers, self._rules, self._run = accounts, recorder, offers, rules, run

    def record(self, ticket: Ticket, opening: Attempt, reply: Reply, endpoint: Endpoint) -> tuple[Outcome, Attempt]:
        """The reply is left with the fault that today's rules find in it, if any."""
        if reply.message and reply.fault is None:
            reply.fault = self._offers.fault_in_calls(ticket, reply.message)
        outcome = self._outcome_of(ticket, opening, reply, endpoint)
        if outcome.offers and not outcome.disallowed:
            reply.fault = None
        attempt = self._accounts.close(ticket, endpoint, opening, reply, fell_back=bool(outcome.substituted))
        if outcome.substituted and not self._rules.allow_fallback:
            attempt.error_message = f"Not used: the provider served another model than {opening.model_requested}."
        self._recorder.closed(ticket.step.request, outcome, attempt)
        ticket.latest_attempt = attempt.number
        return outcome, attempt

    def _outcome_of(self, ticket: Ticket, opening: Attempt, reply: Reply, endpoint: Endpoint) -> Outcome:
        outcome = Outcome(opening.number, preview_run=self._run.preview_run, max_tokens=ticket.max_tokens)
        outcome.private = int(ticket.is_private)
        if fell_back(endpoint.profile, opening.model_requested or "", reply):
            outcome.substituted = 1
        if reply.fault is None:
            outcome.offers, outcome.needs_verdict = self._offers.of(ticket, reply.message)
        elif reply.fault.code == TRUNCATED.code and (reply.text or "").strip() and not reply.message:
            outcome.offers, outcome.needs_verdict = self._offers.of(ticket, None)
            outcome.cut_off = 1
        if not self._rules.allow(outcome):
            outcome.disallowed = 1
        return outcome
