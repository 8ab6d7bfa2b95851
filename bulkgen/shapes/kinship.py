"""When a job is reshaped: the ids that a new row's input rows had under the earlier shape."""

from contextlib import suppress

from bulkgen.errors import RowError
from bulkgen.facts.shape import Shape
from bulkgen.inputs.cells import printed
from bulkgen.inputs.columns import Finder
from bulkgen.job.settings import Job
from bulkgen.prompts.render import Source
from bulkgen.prompts.request import digest
from bulkgen.shapes.expression import Expression
from bulkgen.shapes.group import group_value
from bulkgen.text import Json

# Where the earlier id column is not known, any cell up to this length may have been the id.
LONGEST_ID = 200


def shape_of(job: Job) -> Shape:
    dimensions = job.dimensions
    over = digest((list(job.each.items()), job.samples)) if dimensions else ""
    return Shape(job.id, job.group, list(dimensions), over)


def is_reshaped(earlier: Shape, now: Shape) -> bool:
    return (earlier.group, earlier.each_digest) != (now.group, now.each_digest)


class Kinship:
    def __init__(self, earlier: Shape, source: Source) -> None:
        self._id = Finder([earlier.id]) if earlier.id else None
        self._group = Expression("group", earlier.group, source) if earlier.group else None

    def earlier_ids(self, members: list[Json]) -> set[str]:
        """Without what `each` added to them."""
        ids: set[str] = set()
        for row in members:
            if self._group:
                with suppress(RowError):
                    ids.add(group_value(self._group, row))
            elif self._id:
                ids.update(printed(row[column]) for column in self._id.columns(row).values())
            else:
                ids.update(text for text in map(printed, row.values()) if len(text) <= LONGEST_ID)
        return ids - {""}
