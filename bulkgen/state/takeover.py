"""Keeps a journal that has missed some runs from bringing back a text that those runs withdrew.

A restore adds the output's records to those that the journal has. The output does not say which of the journal's own
texts an editor, an undo or a changed rule has withdrawn since, so `decide` could fall back to one of them.
"""

from operator import attrgetter

from msgspec import structs

from bulkgen.records import ANSWER, EDITOR_REJECTED, INVALID_OUTPUT, REJECTED, UNDONE, Rules, Run, Verdict
from bulkgen.state.decide import Content, decide
from bulkgen.state.history import RowHistory, is_editors_text
from bulkgen.state.journal import Journal
from bulkgen.state.queries import load_current_rows
from bulkgen.state.writer import JournalWriter

NOT_VALIDATED = "The rules have changed since this text was validated."

_get_validation_rules = attrgetter("check_digest", "judge", "escalate_when")


def withdraw_outdated_texts(journal: Journal, restore: Run, earlier_rules: Rules, rules: Rules) -> None:
    """Withdraw such texts, in the transaction of the restore, which has made every row dirty."""
    if restore.first_attempt == 1:
        return
    has_new_rules = _get_validation_rules(rules) != _get_validation_rules(earlier_rules)
    writer = JournalWriter(journal)
    for row in load_current_rows(journal):
        while text := _find_own_text(row, rules, restore):
            number = text.summary.attempt
            if withdrawal := _find_restored_rejection(journal, text, restore) or _find_restored_undo(text, restore):
                verdict = structs.replace(withdrawal, attempt=number)
            elif has_new_rules and text.summary.kind == ANSWER:  # The next plan validates the text again, at no cost.
                verdict = Verdict(number, REJECTED, restore.number, code=INVALID_OUTPUT, message=NOT_VALIDATED)
            else:
                break
            text.link.verdicts.append(verdict)
            writer.add_verdict(row.number, text.link.request, verdict)
        writer.commit()


def _find_own_text(row: RowHistory, rules: Rules, restore: Run) -> Content | None:
    """Return the row's content or draft, if it is a valid text that did not come from the output."""
    decision = decide(row, rules)
    for text in filter(None, (decision.content, decision.draft)):
        summary = text.summary
        if summary.attempt < restore.first_attempt and text.link.passes(summary):
            return text
    return None


def _find_restored_rejection(journal: Journal, text: Content, restore: Run) -> Verdict | None:
    """Return an editor's rejection of the output's copy of this text. The output may have dropped that copy's text."""
    own_text = text.text or journal.attempt(text.summary.attempt).text
    possible_texts = (own_text, None) if text.summary.kind == ANSWER else (own_text,)
    for verdict in reversed(text.link.verdicts):
        is_restored = verdict.kind == EDITOR_REJECTED and verdict.attempt >= restore.first_attempt
        if is_restored and journal.attempt(verdict.attempt).text in possible_texts:
            return verdict
    return None


def _find_restored_undo(text: Content, restore: Run) -> Verdict | None:
    """Return the output's undo of the text's request, unless the text has been approved by an editor."""
    undos = [verdict for verdict in text.link.verdicts if verdict.kind == UNDONE]
    if not undos or is_editors_text(text.link, text.summary):
        return None
    # Format 2 did not say which attempt was undone.
    is_restored = undos[-1].attempt >= restore.first_attempt or undos[-1].run == restore.number
    return undos[-1] if is_restored else None
