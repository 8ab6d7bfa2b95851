"""Learns how large a batch's file may be. A gateway or a proxy often takes less than the provider documents."""

from bulkgen.providers.reply import CallFailure
from bulkgen.text import shorten

# This is more than any batch protocol adds around the body of one request.
LINE_OVERHEAD_BYTES = 200
# No real limit is this low, so the refusal of a smaller request says something about the endpoint and not the row.
MIN_REFUSED_REQUEST_BYTES = 400


class SizeLimit:
    """The limit starts as the provider's, and each file that is refused as too large lowers it to half that file.

    A request above the limit is still tried in a file of its own, unless one as large has been refused alone.
    """

    def __init__(self, max_file_bytes: int) -> None:
        self._max_file_bytes = max_file_bytes
        self._max_request_bytes = max_file_bytes - LINE_OVERHEAD_BYTES
        # Why a row with a larger request fails.
        self.explanation = "Its request is larger than a batch may be."

    def allows_request(self, request_bytes: int) -> bool:
        return request_bytes <= self._max_request_bytes

    def allows_file(self, file_bytes: int) -> bool:
        """Return whether a file with several requests may be this large."""
        return file_bytes <= self._max_file_bytes

    def record_refused_file(self, file_bytes: int) -> None:
        self._max_file_bytes = min(self._max_file_bytes, file_bytes // 2)

    def record_refused_request(self, request_bytes: int, failure: CallFailure) -> None:
        """Take note that a file with only this request was refused."""
        self._max_request_bytes = min(self._max_request_bytes, request_bytes - 1)
        self.explanation = f"Its request is larger than a batch may be. ({shorten(failure.message, 200)})"
