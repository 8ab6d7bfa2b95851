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
        self.job = job
        self.journal = journal
        self.run = run
        self.credentials = credentials
        self.clock = context.clock
        self.observer = context.observer
        self.checkpointer = checkpointer
        self._worker = worker

        uses_batches = job.config.batches.batch
        self.is_preview = run.command == "preview"
        self.submits_batches = uses_batches and not self.is_preview
        self.has_batches = not self.is_preview and (uses_batches or bool(BatchStore(journal).open_batches()))
        self.progress = Progress(row_count)

        # Each group uses those before it.
        self._set_up_stops(context, checkpointer, worker)
        self._set_up_requests()
        self._set_up_ledger(context)
        self._set_up_routes(plan, max_in_flight_per_endpoint)
        self._set_up_outcomes(plan)
        self._set_up_replies(plan)
        self._set_up_dispatcher()

    def _set_up_stops(self, context: RunContext, checkpointer: Checkpointer, worker: Worker) -> None:
        """Create what stops the run, and the queue of tasks, whose errors stop it too."""
        config = self.job.config
        self.stop_controller = StopController(
            context,
            grace_s=config.stopping.grace,
            patience_s=config.retries.patience,
            find_blocker=lambda: checkpointer.blocker() or worker.blocker(),
            check_journal=self.journal.require_file_present,
        )
        self.tasks = TaskQueue(self.stop_controller.abort)

    def _set_up_requests(self) -> None:
        """Create the queue of rows, and what turns them into the bodies of requests."""
        config = self.job.config
        self.queue = SendQueue(
            self.journal,
            self.job.overrides,
            config.validation.escalate,
            use_batches=self.submits_batches,
            live_routes=list_live_routes(config),
        )
        self._packer = self._create_packer() if config.costs.pack > 1 or self.has_batches else None
        self.workarounds = Workarounds(self.job, self.observer)
        self._encoder = RequestEncoder(self.job, self.workarounds)

    def _set_up_ledger(self, context: RunContext) -> None:
        """Create what records each attempt and its cost."""
        config = self.job.config
        self.writer = JournalWriter(self.journal, self.job.request_template.name)
        self.cost_tracker = CostTracker(
            config.costs,
            self.run,
            self.journal,
            endpoints=[credentials.endpoint for credentials in self.credentials],
            allow_fallback=config.connection.allow_fallback,
            already_spent=context.already_spent,
            other_steps=context.other_steps,
        )
        self._attempt_tracker = AttemptTracker(
            self.run,
            self.journal.next_attempt_number(),
            self.writer,
            self.cost_tracker,
            has_other_prompt=self.job.retry_template is not None,
        )

    def _set_up_routes(self, plan: Plan, max_in_flight_per_endpoint: int) -> None:
        """Create the endpoints, with the rate limits that the last run learned."""
        config = self.job.config
        self.limits_store = LearnedLimitsStore(plan, self.journal)
        endpoints = create_endpoints(
            [credentials.endpoint for credentials in self.credentials],
            self.limits_store,
            max_in_flight_per_endpoint,
            self.tasks.wake,
            rate_limits=config.rate_limits,
            retries=config.retries,
            costs=config.costs,
            prompt_cache=config.connection.prompt_cache,
        )
        self.routes = Routes(self.job, endpoints, self.stop_controller)

    def _set_up_outcomes(self, plan: Plan) -> None:
        """Create what finishes a row, or sends it again after a failure."""
        retries = self.job.config.retries
        self._outcomes = OutcomeTracker(
            run=self.run,
            rules=self.job.rules,
            attempts_per_run=retries.attempts,
            journal=self.journal,
            writer=self.writer,
            queue=self.queue,
            attempt_tracker=self._attempt_tracker,
            stop_controller=self.stop_controller,
            progress=self.progress,
            observer=self.observer,
            job_has_answers=self.run.command != "run" or plan.counts.kinds["unchanged"] > 0,
            has_working_when=plan.counts.has_working_when,
            packer=self._packer,
            shared_escalations=self._create_shared_escalations(),
        )
        self._retry_policy = RetryPolicy(
            retries,
            queue=self.queue,
            routes=self.routes,
            workarounds=self.workarounds,
            outcomes=self._outcomes,
            stop_controller=self.stop_controller,
            clock=self.clock,
            observer=self.observer,
        )
        has_open_verdicts = BatchStore(self.journal).has_verdict_lines
        self.judge_trial = JudgeTrial(
            self.queue, self._outcomes, self.stop_controller, has_open_verdicts=has_open_verdicts
        )

    def _set_up_replies(self, plan: Plan) -> None:
        """Create the handler, which records each reply and then validates it or runs its tools."""
        job = self.job
        recorder = ReplyRecorder(
            self.run,
            job.rules,
            self.writer,
            self._attempt_tracker,
            job.request_template.tools,
            has_validators=job.code.validators.has_validators,
            schema=job.request_template.schema,
        )
        processor = ReplyProcessor(
            job,
            run=self.run,
            journal=self.journal,
            staging=plan.staging,
            writer=self.writer,
            worker=self._worker,
            queue=self.queue,
            tasks=self.tasks,
            outcomes=self._outcomes,
        )
        self._handler = ReplyHandler(
            job.config.connection,
            recorder=recorder,
            processor=processor,
            retry_policy=self._retry_policy,
            judge_trial=self.judge_trial,
            outcomes=self._outcomes,
            stop_controller=self.stop_controller,
            observer=self.observer,
            packer=self._packer,
        )

    def _set_up_dispatcher(self) -> None:
        self.dispatcher = Dispatcher(
            self.job,
            self.journal,
            worker=self._worker,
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
