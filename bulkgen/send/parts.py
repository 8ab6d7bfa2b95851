"""Creates the objects that send one run's rows, and gives each of them only the others that it needs."""

from typing import TYPE_CHECKING

from bulkgen.plan.planner import Plan
from bulkgen.providers.endpoints import Credentials
from bulkgen.providers.routes import list_live_routes
from bulkgen.records import JUDGE, Run
from bulkgen.runtime import Progress, RunContext
from bulkgen.send.attempts import AttemptTracker
from bulkgen.send.checkpoint import Checkpointer
from bulkgen.send.costs import CostTracker
from bulkgen.send.dispatcher import Dispatcher
from bulkgen.send.encoder import RequestEncoder
from bulkgen.send.endpoint_setup import LearnedLimitsStore, create_endpoints
from bulkgen.send.handler import ReplyHandler, ReplyRecorder
from bulkgen.send.judge_trial import JudgeTrial
from bulkgen.send.outcomes import OutcomeTracker
from bulkgen.send.processor import ReplyProcessor
from bulkgen.send.queue import SendQueue
from bulkgen.send.retries import RetryPolicy
from bulkgen.send.routes import Routes
from bulkgen.send.stops import StopController
from bulkgen.send.tasks import TaskQueue
from bulkgen.send.workarounds import Workarounds
from bulkgen.send.worker import Worker
from bulkgen.state.batches import BatchStore
from bulkgen.state.journal import Journal
from bulkgen.state.writer import JournalWriter

if TYPE_CHECKING:
    from bulkgen.send.batch.client import BatchClient
    from bulkgen.send.batch.submitter import BatchSubmitter
    from bulkgen.send.batch.tracker import BatchTracker
    from bulkgen.send.packing import Packer
    from bulkgen.send.shared_escalations import SharedEscalations


class SendParts:
    """Everything that the `Scheduler` of one run drives."""

    def __init__(
        self,
        plan: Plan,
        journal: Journal,
        run: Run,
        credentials: list[Credentials],
        context: RunContext,
        checkpointer: Checkpointer,
        worker: Worker,
        max_in_flight_per_endpoint: int,
        row_count: int,
    ) -> None:
        job = plan.prepared
        config = job.config
        self.job = job
        self.journal = journal
        self.run = run
        self.credentials = credentials
        self.clock = context.clock
        self.observer = context.observer
        self.checkpointer = checkpointer

        self.is_preview = run.command == "preview"
        self.submits_batches = config.batches.batch and not self.is_preview
        self.has_batches = not self.is_preview and (config.batches.batch or bool(BatchStore(journal).open_batches()))

        self.progress = Progress(row_count)
        self.stop_controller = StopController(
            context,
            grace_s=config.stopping.grace,
            patience_s=config.retries.patience,
            find_blocker=lambda: checkpointer.blocker() or worker.blocker(),
            check_journal=journal.require_file_present,
        )
        self.writer = JournalWriter(journal, job.request_template.name)
        self.tasks = TaskQueue(self.stop_controller.abort)
        live_routes = list_live_routes(config)
        self.queue = SendQueue(
            journal,
            job.overrides,
            config.validation.escalate,
            use_batches=self.submits_batches,
            live_routes=live_routes,
        )
        self._packer = self._create_packer() if config.costs.pack > 1 or self.has_batches else None
        self.workarounds = Workarounds(job, self.observer)
        self._encoder = RequestEncoder(job, self.workarounds)
        configs = [endpoint_credentials.endpoint for endpoint_credentials in credentials]
        self.cost_tracker = CostTracker(
            config.costs,
            run,
            journal,
            endpoints=configs,
            allow_fallback=config.connection.allow_fallback,
            already_spent=context.already_spent,
            other_steps=context.other_steps,
        )
        self._attempt_tracker = AttemptTracker(
            run,
            journal.next_attempt_number(),
            self.writer,
            self.cost_tracker,
            has_other_prompt=job.retry_template is not None,
        )
        self.limits_store = LearnedLimitsStore(plan, journal)
        endpoints = create_endpoints(
            configs,
            self.limits_store,
            max_in_flight_per_endpoint,
            self.tasks.wake,
            rate_limits=config.rate_limits,
            retries=config.retries,
            costs=config.costs,
            prompt_cache=config.connection.prompt_cache,
        )
        self.routes = Routes(job, endpoints, self.stop_controller)
        self._outcomes = OutcomeTracker(
            run=run,
            rules=job.rules,
            attempts_per_run=config.retries.attempts,
            journal=journal,
            writer=self.writer,
            queue=self.queue,
            attempt_tracker=self._attempt_tracker,
            stop_controller=self.stop_controller,
            progress=self.progress,
            observer=self.observer,
            job_has_answers=run.command != "run" or plan.counts.kinds["unchanged"] > 0,
            has_working_when=plan.counts.has_working_when,
            packer=self._packer,
            shared_escalations=self._create_shared_escalations(),
        )
        self._retry_policy = RetryPolicy(
            config.retries,
            queue=self.queue,
            routes=self.routes,
            workarounds=self.workarounds,
            outcomes=self._outcomes,
            stop_controller=self.stop_controller,
            clock=self.clock,
            observer=self.observer,
        )
        self._processor = ReplyProcessor(
            job,
            run=run,
            journal=journal,
            staging=plan.staging,
            writer=self.writer,
            worker=worker,
            queue=self.queue,
            tasks=self.tasks,
            outcomes=self._outcomes,
        )
        recorder = ReplyRecorder(
            run,
            job.rules,
            self.writer,
            self._attempt_tracker,
            job.request_template.tools,
            has_validators=job.code.validators.has_validators,
            schema=job.request_template.schema,
        )
        self.judge_trial = JudgeTrial(
            self.queue, self._outcomes, self.stop_controller, has_open_verdicts=BatchStore(journal).has_verdict_lines
        )
        self._handler = ReplyHandler(
            config.connection,
            recorder=recorder,
            processor=self._processor,
            retry_policy=self._retry_policy,
            judge_trial=self.judge_trial,
            outcomes=self._outcomes,
            stop_controller=self.stop_controller,
            observer=self.observer,
            packer=self._packer,
        )

        self.dispatcher = Dispatcher(
            job,
            journal,
            worker=worker,
            routes=self.routes,
            queue=self.queue,
            tasks=self.tasks,
            encoder=self._encoder,
            cost_tracker=self.cost_tracker,
            attempt_tracker=self._attempt_tracker,
            handler=self._handler,
            retry_policy=self._retry_policy,
            judge_trial=self.judge_trial,
            outcomes=self._outcomes,
            stop_controller=self.stop_controller,
            progress=self.progress,
            clock=self.clock,
            packer=self._packer,
        )

    def _create_shared_escalations(self) -> "SharedEscalations | None":
        rules = self.job.rules
        if not (rules.escalation and self.job.config.costs.dedupe):
            return None
        from bulkgen.send.shared_escalations import SharedEscalations  # Most jobs have no second model.

        return SharedEscalations(self.run, rules, self.journal, self.writer, self.queue, self._attempt_tracker)

    def _create_packer(self) -> "Packer":
        """Return what makes packs and splits them. An open batch may hold packs even if the job makes none now."""
        from bulkgen.send.packing import Packer, PackSize  # Most jobs have no packs.

        return Packer(self.job, self.queue, PackSize(self.job.config.costs.pack, self.observer))

    def create_tracker_and_submitter(self, client: "BatchClient") -> "tuple[BatchTracker, BatchSubmitter | None]":
        """Return what follows this run's batches, and what submits new ones unless the run only collects or cancels."""
        from bulkgen.send.batch.builder import BatchBuilder
        from bulkgen.send.batch.capacity import QueueCapacity
        from bulkgen.send.batch.collector import BatchCollector
        from bulkgen.send.batch.submitter import BatchSubmitter
        from bulkgen.send.batch.tracker import BatchTracker
        from bulkgen.send.batch.verdicts import BatchVerdicts

        job = self.job
        config = job.config.batches
        store = BatchStore(self.journal)
        collector = BatchCollector(
            self.run,
            self.journal,
            self.writer,
            self._attempt_tracker,
            queue=self.queue,
            tasks=self.tasks,
            handler=self._handler,
            retry_policy=self._retry_policy,
            resume=self.dispatcher.resume,
            pack_size=job.config.costs.pack,
        )
        tracker = BatchTracker(client, store, collector, self.clock, due_s=config.due, cancel=job.cancel)
        if not config.batch or tracker.cancels_all:
            return tracker, None

        provider_max_rows = client.profile.batches.max_rows if client.profile.batches else 1
        max_rows = min(config.batch_rows or provider_max_rows, provider_max_rows)
        capacity = QueueCapacity(max_rows, self.journal.state().last_run)
        verdicts = None
        if judge_pool := self.routes.pools.get(JUDGE):
            verdicts = BatchVerdicts(job, self.journal, self.queue, self.cost_tracker, judge_pool.endpoints[0])
        assert self._packer is not None
        builder = BatchBuilder(
            job,
            client,
            store=store,
            capacity=capacity,
            collector=collector,
            verdicts=verdicts,
            pack_size=self._packer.size,
            judge_trial=self.judge_trial,
            queue=self.queue,
            encoder=self._encoder,
            cost_tracker=self.cost_tracker,
            outcomes=self._outcomes,
            stop_controller=self.stop_controller,
            clock=self.clock,
        )
        submitter = BatchSubmitter(
            client,
            store=store,
            capacity=capacity,
            builder=builder,
            tracker=tracker,
            checkpointer=self.checkpointer,
            stop_controller=self.stop_controller,
            clock=self.clock,
        )
        return tracker, submitter
