"""What a scan learnt of the input as a whole."""

from msgspec import Struct, field

from bulkgen.facts.shape import Shape


class Scanned(Struct):
    rows: int = 0
    has_ids: bool = False
    # The columns in which ids were found.
    id_columns: set[str] = set()
    prints_no_column: bool = False
    # These three are of the rows that were rendered, among which are all that may be sent.
    models: set[str] = set()
    fields_used: set[str] = set()
    overruled: set[str] = set()
    # The columns that requests are made from.
    columns_used: list[str] = []
    has_text_cells: bool = False
    # Some request asks for logprobs, or for more than one choice.
    asks_logprobs: bool = False
    asks_choices: bool = False
    left_out_warning: str | None = None
    # A request holds an image file, or includes a file that its row names.
    reads_files: bool = False
    shape: Shape = field(default_factory=Shape)
    # Of what templates print: nested names that no row has, and names that are blank in every row.
    absent_names: list[str] = []
    blank_names: list[str] = []
