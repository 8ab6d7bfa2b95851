"""Server-sent events. Invariant: however the bytes are split, the same payloads come out."""

BOM = b"\xef\xbb\xbf"


class EventParser:
    """`_pending` holds the unfinished event in pieces, none empty, with every line ending made a line feed."""

    def __init__(self) -> None:
        self._pending: list[bytes] = []
        self._after_cr = False
        self._started = False

    def feed(self, chunk: bytes) -> list[bytes]:
        """The data of each event that this chunk completes."""
        if not chunk:
            return []
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        if b"\r" in chunk:
            chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        end = chunk.rfind(b"\n\n")
        if end >= 0:
            complete, rest = chunk[:end], chunk[end + 2 :]
        elif self._pending and chunk.startswith(b"\n") and self._pending[-1].endswith(b"\n"):
            complete, rest = b"", chunk[1:]  # the blank line was split between two chunks
        else:
            if chunk:
                self._pending.append(chunk)
            return []
        self._pending.append(complete)
        payloads = self.finish()
        if rest:
            self._pending.append(rest)
        return payloads

    def finish(self) -> list[bytes]:
        """What is left. Some servers close without the blank line that should end their last event."""
        events, self._pending = b"".join(self._pending), []
        if not self._started:
            events, self._started = events.removeprefix(BOM), True
        if events.startswith(b"data: "):
            # Nearly every event is a single data line, and then one split does for all.
            payloads = events.removeprefix(b"data: ").split(b"\n\ndata: ")
            if b"\n" not in b"".join(payloads):
                return payloads
        return [data for event in events.split(b"\n\n") if (data := _data_of(event)) is not None]


def _data_of(event: bytes) -> bytes | None:
    lines = []
    for line in event.split(b"\n"):
        field, _, value = line.partition(b":")
        if field == b"data":
            lines.append(value.removeprefix(b" "))
        elif field == b"error":  # older llama.cpp
            return b'{"error":%s}' % value
    return b"\n".join(lines) if lines else None
