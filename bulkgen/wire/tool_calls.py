"""Joins tool calls that arrive in pieces."""

from typing import Any, NamedTuple

from bulkgen.text import Json, json_text, mend_all


class _Call(NamedTuple):
    fields: Json
    argument_pieces: list[str]


class ToolCalls:
    """A new id starts a call; else a piece goes by its index; else it extends the last call."""

    def __init__(self) -> None:
        self._calls: list[_Call] = []
        self._by_id: dict[str, int] = {}
        self._by_index: dict[int, int] = {}

    def add(self, pieces: list[Json], *, in_pieces: bool) -> None:
        for piece in pieces:
            place = self._place(piece) if in_pieces else len(self._calls)
            if place == len(self._calls):
                self._calls.append(_Call({"id": "", "type": "function", "function": {"name": ""}}, []))
            _extend(self._calls[place], piece)

    def _place(self, piece: Json) -> int:
        call_id, index, new = piece.get("id"), piece.get("index"), len(self._calls)
        if call_id and isinstance(call_id, str):
            # One id under a fresh index is a second call from a server that reuses ids.
            reused = isinstance(index, int) and index not in self._by_index
            place = self._by_id[call_id] = new if reused else self._by_id.get(call_id, new)
        elif isinstance(index, int):
            place = self._by_index.get(index, new)
        else:
            place = max(0, new - 1)
        if isinstance(index, int):
            self._by_index[index] = place
        return place

    def whole(self) -> list[Json]:
        return [_joined(call) for call in self._calls]


def _extend(call: _Call, piece: Json) -> None:
    call.fields.update((key, value) for key, value in piece.items() if value and key not in ("index", "function"))
    if isinstance(function := piece.get("function"), dict):
        call.fields["function"].update((key, value) for key, value in function.items() if value and key != "arguments")
        if (more := function.get("arguments")) is not None:
            call.argument_pieces.append(more if isinstance(more, str) else json_text(mend_all(more)))


def _joined(call: _Call) -> Any:
    function = call.fields["function"] | {"arguments": "".join(call.argument_pieces)}
    return mend_all(call.fields | {"function": function})
