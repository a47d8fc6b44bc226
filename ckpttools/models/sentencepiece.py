"""The tokens of a SentencePiece model: a protobuf message that begins with one field for each."""

from __future__ import annotations

_FIRST_FIELD_WITH_LENGTH = b"\x0a"


def sentencepiece_tokens(data: bytes) -> list[str]:
    """Return the tokens in order of id, or none for a file of another kind, such as tiktoken's."""
    tokens, position = [], 0
    while piece := _first_field(data, position):
        if (text := _first_field(data, piece.start)) is None:
            return []
        tokens.append(data[text].decode(errors="replace"))
        position = piece.stop
    return tokens


def _first_field(data: bytes, position: int) -> slice | None:
    if data[position : position + 1] != _FIRST_FIELD_WITH_LENGTH:
        return None
    length = 0
    for index, byte in enumerate(data[position + 1 : position + 6]):
        length |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            start = position + 2 + index
            return slice(start, start + length) if start + length <= len(data) else None
    return None
