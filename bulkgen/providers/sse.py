"""An incremental parser for server-sent events. It gives the same payloads however the bytes are split into chunks."""

BOM = b"\xef\xbb\xbf"


class EventParser:
    """Extracts the data of each event from a stream of bytes."""

    def __init__(self) -> None:
        # These are the fragments of the unfinished event. None is empty, and every line ending is a line feed.
        self._pending: list[bytes] = []
        self._after_carriage_return = False
        self._started = False

    def feed(self, chunk: bytes) -> list[bytes]:
        """Return the data of each event that this chunk completes."""
        if not chunk:
            return []
        if self._after_carriage_return:
            chunk = chunk.removeprefix(b"\n")
        self._after_carriage_return = chunk.endswith(b"\r")
        if b"\r" in chunk:
            chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        end = chunk.rfind(b"\n\n")
        if end >= 0:
            self._pending.append(chunk[:end])
            remainder = chunk[end + 2 :]
        elif self._pending and chunk.startswith(b"\n") and self._pending[-1].endswith(b"\n"):
            # The blank line that ends the event was split between two chunks.
            remainder = chunk[1:]
        else:
            if chunk:
                self._pending.append(chunk)
            return []
        payloads = self.flush()
        if remainder:
            self._pending.append(remainder)
        return payloads

    def flush(self) -> list[bytes]:
        """Return the data of the buffered events.

        Call this at the end of a stream, because some servers omit the blank line after their last event.
        """
        events = b"".join(self._pending)
        self._pending = []
        if not self._started:
            events = events.removeprefix(BOM)
            self._started = True
        if events.startswith(b"data: "):
            # Nearly every event is a single data line, and then one split parses them all.
            payloads = events.removeprefix(b"data: ").split(b"\n\ndata: ")
            if b"\n" not in b"".join(payloads):
                return payloads
        return [data for event in events.split(b"\n\n") if (data := _parse_event(event)) is not None]


def _parse_event(event: bytes) -> bytes | None:
    """Return the event's data, or None if it has none."""
    data_lines = []
    for line in event.split(b"\n"):
        field, _, value = line.partition(b":")
        if field == b"data":
            data_lines.append(value.removeprefix(b" "))
        elif field == b"error":  # Older versions of llama.cpp send this field.
            return b'{"error":%s}' % value
    return b"\n".join(data_lines) if data_lines else None
