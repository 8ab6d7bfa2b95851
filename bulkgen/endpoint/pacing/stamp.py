"""What was true as a request left, against which its reply is read."""

from msgspec import Struct


class Stamp(Struct, gc=False):
    number: int
    at: float
    others_in_flight: int
    # Estimated tokens of every request so far, this one included.
    tokens_so_far: int
