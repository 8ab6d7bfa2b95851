"""What the parts of the sending loop share for the length of one run."""

from typing import NamedTuple

from bulkgen.config.settings import JobConfig
from bulkgen.records import Rules, Run
from bulkgen.runtime import Clock, Observer, Progress
from bulkgen.send.costs import CostTracker
from bulkgen.send.endpoints import EndpointPool
from bulkgen.send.queue import SendQueue
from bulkgen.send.stops import StopController
from bulkgen.send.tasks import Tasks
from bulkgen.state.writer import JournalWriter


class Sitting(NamedTuple):
    config: JobConfig
    rules: Rules
    run: Run
    clock: Clock
    observer: Observer
    progress: Progress
    stop_controller: StopController
    tasks: Tasks
    endpoint_pool: EndpointPool
    queue: SendQueue
    cost_tracker: CostTracker
    writer: JournalWriter

    # Why the run before this one stopped, if it did.
    last_stop: str | None
