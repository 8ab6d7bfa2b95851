"""The former name of `Departure`."""

from bulkgen.endpoint.pacing.departure import Departure

Stamp = Departure
