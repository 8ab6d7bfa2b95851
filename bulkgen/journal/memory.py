"""What a journal remembers between runs, apart from rows and attempts. These are stored: add fields with defaults."""

from msgspec import Struct, field

from bulkgen.endpoint.pacing.pacer import Finding
from bulkgen.facts.rules import Rules
from bulkgen.facts.scanned import Scanned
from bulkgen.facts.shape import Shape
from bulkgen.job.invocation import Invocation
from bulkgen.money.books import Books
from bulkgen.text import Json

MOST_PUBLICATIONS = 100


class Pace(Struct):
    # A digest of the address and the models, since an address can hold a secret.
    found_for: str = field(name="for")
    finding: Finding


class BatchRoom(Struct):
    """What was learnt of the provider's queue, while rows still wait for room in it."""

    rows: int
    waiting_since: float


class LastRun(Struct):
    """What the last run was given and found. It travels in the output too, for when the journal is gone."""

    recipe: str | None = None
    rules: Rules = Rules()
    # The chat fields that were flags.
    forced: Json | None = None
    # The earlier recipes whose answers stay, until a redo.
    kept: list[str] | None = None
    invocation: Invocation | None = None
    pace: Pace | None = None
    # Other journals' publications that this one has been restored from.
    taken_over: list[str] | None = None
    # Rows share requests, or once did.
    shares_requests: bool = False
    shape: Shape | None = None
    # A random name for the output, by which its review sheets are known.
    tag: str | None = None
    # The input columns that requests are made from, and whether the input holds numbers as text.
    columns_used: list[str] | None = None
    has_text_cells: bool = False
    batch_room: BatchRoom | None = None
    # The names of those that the job lists, and by a digest like that of `pace`, what each was found to allow.
    endpoints: list[str] = []
    paces: dict[str, Finding] = {}


class Publications(Struct):
    """The outputs that this journal has written or been restored from, each known by a random name."""

    current: str | None = None
    current_books: Books = field(default_factory=Books)
    # The seal of the current one's file, if this journal wrote it.
    seal: str | None = None
    # A reader may hold one of these still, or a backup may be put back.
    earlier: list[str] = []
    # After a kill or a lost reply these may have landed unknown to us, and must not look like a stranger's.
    unconfirmed: dict[str, Books] = {}
    # The tokens of the batches that the current one tells of.
    batches: list[str] = []

    @property
    def names(self) -> list[str]:
        return [name for name in (*self.earlier, *self.unconfirmed, self.current) if name]

    def wrote(self, seal: str | None) -> bool:
        """Whether the file with that seal is the current publication, byte for byte."""
        return seal is not None and seal == self.seal

    def confirm(self, name: str, books: Books, seal: str | None) -> None:
        self.earlier = [each for each in self.names if each != name][-MOST_PUBLICATIONS:]
        self.current, self.current_books, self.seal, self.unconfirmed = name, books, seal, {}


class Memory(Struct):
    last_run: LastRun = field(default_factory=LastRun)
    publications: Publications = field(default_factory=Publications)
    scanned: Scanned = field(default_factory=Scanned)
    # A digest of all but the input that the rows were rendered and judged by. Settled rows are so under this alone.
    basis: str | None = None
    # A digest of the basis and the whole input, while the output holds all that the journal has for them.
    published_source: str | None = None
    # `apply`, `undo` or `fill` has added facts that the output does not hold yet.
    is_amended: bool = False
    # A run has listed its rows, and not yet written them all.
    has_unpublished_rows: bool = False
