"""Chooses what the output must hold so that people's decisions on a row outlive the journal."""

from bulkgen.decide import Content, Decision, billed_link, last_approved, problem_with
from bulkgen.facts.editorial import edits_of, latest_veto, word_on
from bulkgen.facts.row import EDIT, VETOED, Facts
from bulkgen.facts.rules import REQUIRED, Rules
from bulkgen.journal.journal import Journal
from bulkgen.output.stored import KeptDecisions, KeptText
from bulkgen.text import json_text


def text_of_answer(journal: Journal, answer: Content) -> str:
    """As a person is to read it."""
    if answer.text:
        return answer.text
    attempt = journal.attempt(answer.outcome.attempt)
    return json_text(attempt.tool_calls) if attempt.tool_calls and not attempt.text else attempt.text or ""


def decisions_to_keep(journal: Journal, row: Facts, decision: Decision, rules: Rules) -> KeptDecisions:
    """Its content and draft, the text that it would fall back to, its latest edit, and its latest rejected text."""
    texts = [decision.content, decision.held, last_approved(row, rules, besides=decision.content)]
    texts += [Content(*edit) for edit in edits_of(row)[-1:]]
    if veto := decision.veto or latest_veto(row, row.links):
        texts += [
            Content(link, outcome) for link in row.links for outcome in link.texts if outcome.attempt == veto.attempt
        ]
    by_attempt = {text.outcome.attempt: text for text in reversed(texts) if text}
    billed = billed_link(row, decision)
    return KeptDecisions(
        [_kept(journal, by_attempt[attempt], decision, rules) for attempt in sorted(by_attempt)],
        billed.hash if billed and billed is not row.own else None,
        has_veto=decision.veto is not None,
        is_undone=decision.is_undone,
    )


def _kept(journal: Journal, text: Content, decision: Decision, rules: Rules) -> KeptText:
    link, outcome = text.link, text.outcome
    attempt = journal.attempt(outcome.attempt)
    kept = KeptText(link.hash, link.recipe, finish_reason=attempt.finish_reason, is_edit=outcome.offers == EDIT)
    kept.substituted, kept.tool_calls, kept.problem = bool(outcome.substituted), attempt.tool_calls, problem_with(text)
    kept.is_held, kept.source = text is decision.held, attempt.completion_id if kept.is_edit else None
    if word := word_on(link, outcome.attempt):
        kept.says, kept.note, kept.code = word.says, word.message, word.code
    if text is decision.content:
        kept.column = "content"
    elif kept.is_held and decision.status == "waiting" and rules.review == REQUIRED and attempt.text:
        kept.column = "draft"
    elif kept.says != VETOED or kept.is_edit or decision.veto:  # else the model has been told of it
        kept.text = text.text or attempt.text
    return kept
