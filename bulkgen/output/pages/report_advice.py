"""The data of the report's sections on what is wrong, what to do about it, and what packing and escalation did."""

from dataclasses import dataclass, field
from typing import NamedTuple

from bulkgen.records import UsageTotals


class Suggestion(NamedTuple):
    """A command to copy, and what has to happen before it is run."""

    precondition: str
    command: str


class OpenRows(NamedTuple):
    """Rows that are unfinished for one reason, and the ways to finish them."""

    status: str
    # This is the error code, or else the status.
    label: str
    # The key is empty if the rows are not those of one step.
    rows_by_step: dict[str, int]
    descriptions: list[str]
    suggestions: list[Suggestion]


class FailedCheck(NamedTuple):
    """A rule, the number of rows whose latest answer fails it, and the problem of the first of them."""

    step: str
    rule: str
    rows: int
    description: str


@dataclass
class Packing:
    """What the packs of one job or step did, in all the runs that its journal holds."""

    step: str
    packs: int = 0
    rows: int = 0
    # A pack gave no answer for this many of its rows, which were then sent again.
    unanswered: int = 0
    # This counts the other requests, such as repairs and verdicts.
    single_requests: int = 0


@dataclass
class Escalation:
    """How many rows of one job or step needed the second model, and what each model has cost."""

    step: str
    rows: int
    finished_rows: int
    # Whether so many have needed it that it would probably cost less alone.
    is_first_model_wasted: bool
    # The key is the name of a route, and a model's name.
    usage: dict[tuple[str, str], UsageTotals] = field(default_factory=dict)


@dataclass
class Advice:
    """The sections, each of which is left out while its list is empty."""

    open_rows: list[OpenRows] = field(default_factory=list)
    # This many of the rarest error codes are not listed.
    omitted_codes: int = 0
    failed_checks: list[FailedCheck] = field(default_factory=list)
    packing: list[Packing] = field(default_factory=list)
    escalation: list[Escalation] = field(default_factory=list)
