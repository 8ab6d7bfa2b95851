"""What was true as a request left, against which its reply is read."""

from msgspec import Struct


class Departure(Struct, gc=False):
    # Counts from 1, in the order of leaving.
    number: int
    at: float
    others_in_flight: int
    tokens: int
    # Estimated tokens of every request so far, this one included.
    tokens_so_far: int
