"""Find a Ray cluster that cannot be reached before any step of a job sends."""

from collections.abc import Sequence

from bulkgen.commands.steps.support.session import StepSessions
from bulkgen.config.steps import name_step_in_errors
from bulkgen.send.ray import cluster


def require_clusters(sessions: StepSessions, sending: Sequence[str]) -> None:
    """Raise JobError unless each of these steps, which may send in this order, can join its Ray cluster."""
    assert sessions.config
    addresses = [sessions.config.steps[name].cluster.ray for name in sending]
    for index, (name, address) in enumerate(zip(sending, addresses, strict=True)):
        # The first step joins its own cluster before it sends.
        if index and address and address not in addresses[:index]:
            with name_step_in_errors(name), cluster.connect_to_cluster(address, sessions.context.interrupts):
                pass
