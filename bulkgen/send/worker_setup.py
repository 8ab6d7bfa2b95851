"""Opens a run's worker, in this process or on a Ray cluster."""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager

from bulkgen.plan.prepare import PreparedJob
from bulkgen.providers.endpoints import Credentials
from bulkgen.runtime import RunContext
from bulkgen.send.worker import MAX_IN_FLIGHT, LocalWorker, Worker, raise_open_file_limit


@asynccontextmanager
async def open_worker(
    job: PreparedJob, credentials: list[Credentials], context: RunContext
) -> AsyncIterator[tuple[Worker, int]]:
    """Yield the run's worker, and the maximum number of requests that it may have in flight at one endpoint."""
    config = job.config
    concurrency = config.rate_limits.concurrency
    if config.cluster.ray:
        from bulkgen.send.ray.pool import RayPool

        async with aclosing(RayPool(config, job.code.validators.checks, credentials, context.observer)) as pool:
            await pool.wait_until_ready(context.interrupts)
            yield pool, concurrency or MAX_IN_FLIGHT * pool.size
        return

    async with aclosing(LocalWorker(credentials, config.retries.timeout, job.code)) as worker:
        limits = [
            endpoint_credentials.endpoint.concurrency or concurrency or MAX_IN_FLIGHT
            for endpoint_credentials in credentials
        ]
        sockets_needed = min(sum(limits), concurrency) if concurrency else sum(limits)
        sockets_allowed = raise_open_file_limit(sockets_needed)
        max_in_flight = max(limits)
        if sockets_allowed < sockets_needed:
            max_in_flight = max(1, sockets_allowed // len(limits))
            if concurrency:
                problem = f"The limit on open files allows {sockets_allowed} requests in flight."
                context.observer.warn(f"{problem} Raise it with ulimit -n.")
        yield worker, max_in_flight
