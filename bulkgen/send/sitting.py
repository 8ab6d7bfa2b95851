"""What the parts of the sending loop share for the length of one run."""

from typing import NamedTuple

from bulkgen.clock import Clock
from bulkgen.events import Observer, Progress
from bulkgen.facts.rules import Rules
from bulkgen.job.settings import Job
from bulkgen.journal.journal import Run
from bulkgen.journal.recorder import Recorder
from bulkgen.send.accounts import Accounts
from bulkgen.send.backlog import Backlog
from bulkgen.send.brake import Brake
from bulkgen.send.roster import Roster
from bulkgen.send.tasks import Tasks


class Sitting(NamedTuple):
    job: Job
    rules: Rules
    run: Run
    clock: Clock
    observer: Observer
    progress: Progress
    brake: Brake
    tasks: Tasks
    roster: Roster
    backlog: Backlog
    accounts: Accounts
    recorder: Recorder

    # Why the run before this one stopped, if it did.
    last_stop: str | None
