"""A pickle reader that runs nothing.

The standard unpickler cannot be made safe by `find_class` alone: it allocates whatever a length or memo index asks
for, and calls methods of the objects it is handed. This one knows only plain data. What a call or a persistent id
means is left to the caller.
"""

from __future__ import annotations

import struct
from _compat_pickle import IMPORT_MAPPING, NAME_MAPPING
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Protocol

from ckpttools.formats.limits import MAX_NESTING
from ckpttools.formats.limits import MAX_PICKLE_BYTES as MAX_PICKLE_BYTES
from ckpttools.formats.tree import Global, Inert

_MAX_KEY_PARTS = 10_000
# Python refuses to print an integer of more than 4,300 digits.
_MAX_INT_BYTES = 1700


class Meaning(Protocol):
    """What the parts of a pickle that would run code give instead."""

    def call(self, maker: Any, args: tuple[Any, ...]) -> Any: ...

    def new(self, maker: Global | Inert, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    def persistent(self, identifier: Any) -> Any: ...

    def set_state(self, target: Any, state: Any) -> None:
        """Give a state to an object that `call` or `new` made, and that is neither inert nor a dict."""


class PickleError(Exception):
    """The bytes are no pickle that we accept."""


class PickleCutError(PickleError):
    """The bytes end before the pickle does."""

    def __init__(self, needed: int) -> None:
        super().__init__("it ends too early")
        self.needed = needed
        """The least number of bytes with which reading could go on."""


class PickleLimitError(Exception):
    """The pickle exceeds the limit that the message names."""


class PickleFeatureError(Exception):
    """The pickle is sound, but holds what the message names."""


def unpickle(data: bytes, start: int, meaning: Meaning) -> tuple[Any, int]:
    """Return the value of the pickle at `start`, and the position after it."""
    machine = Machine(meaning)
    return machine.run(data, start), machine.position


_FIXED_NUMBERS = {
    ord("M"): struct.Struct("<H"),  # BININT2
    ord("J"): struct.Struct("<i"),  # BININT
    ord("G"): struct.Struct(">d"),  # BINFLOAT
}
_OPERAND_BYTES = {0x72: 4, 0x6A: 4, 0x58: 4, 0x68: 1, 0x4B: 1, 0x71: 1} | {c: s.size for c, s in _FIXED_NUMBERS.items()}
_UINT32 = struct.Struct("<I")
_CONSTANTS = {ord("N"): None, 0x88: True, 0x89: False, ord(")"): ()}
_CONTAINERS: dict[int, Callable[[], Any]] = {ord("}"): dict, ord("]"): list, 0x8F: set}


def _text(raw: bytes) -> str:
    return raw.decode("utf-8", "surrogatepass")


def _python2_text(raw: bytes) -> str | bytes:
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return raw


def _integer(raw: bytes) -> int:
    return int.from_bytes(_short(raw), "little", signed=True)


def _short(digits: bytes) -> bytes:
    if len(digits) > _MAX_INT_BYTES:
        raise PickleLimitError(f"{_MAX_INT_BYTES:,} bytes in an integer")
    return digits


# Opcode: the width of the length that follows it, and what the bytes after that become.
_COUNTED: dict[int, tuple[int, Callable[[bytes], Any]]] = {
    ord("X"): (4, _text),
    0x8C: (1, _text),
    0x8D: (8, _text),
    ord("U"): (1, _python2_text),
    ord("T"): (4, _python2_text),
    ord("C"): (1, bytes),
    ord("B"): (4, bytes),
    0x8E: (8, bytes),
    0x96: (8, bytearray),
    0x8A: (1, _integer),
    0x8B: (4, _integer),
}
# Opcode: what the rest of its line becomes.
_LINES: dict[int, Callable[[bytes], Any]] = {
    ord("I"): lambda line: line == b"01" if line in (b"00", b"01") else int(_short(line)),
    ord("L"): lambda line: int(_short(line).removesuffix(b"L")),
    ord("F"): float,
    ord("V"): lambda line: line.decode("raw-unicode-escape"),
}


class Machine:
    """Runs one pickle. After a `PickleCutError`, `run` may be called again with the bytes from `position` on."""

    def __init__(self, meaning: Meaning, memo: dict[int, Any] | None = None) -> None:
        self.position = 0
        self.data = b""
        self.stack: list[Any] = []
        self.memo = {} if memo is None else memo
        self.memo_length = 0
        """The index that the next MEMOIZE takes."""
        self._meaning = meaning
        self._marks: list[int] = []

    def run(self, data: bytes, start: int = 0) -> Any:
        self.data, self.position = data, start
        try:
            return self._run()
        except (IndexError, KeyError, TypeError, ValueError, OverflowError, struct.error) as error:
            raise PickleError(f"near byte {self.place():,}: {error}") from error

    def place(self) -> int:
        """Return the position as an error should give it."""
        return self.position

    def after_build(self) -> None:
        """Called when the object on top of the stack has its state. A subclass may read ahead here."""

    def _run(self) -> Any:
        """The opcodes that make up a tensor are handled here, inline: a large file has millions of them."""
        data, stack, memo, marks = self.data, self.stack, self.memo, self._marks
        push, pop, uint32, call = stack.append, stack.pop, _UINT32.unpack_from, self._meaning.call
        at, safe_end = self.position, len(data) - 9
        try:
            while True:
                if at >= safe_end:
                    self._require_operand(at)
                code = data[at]
                at += 1
                if code == 0x72:  # LONG_BINPUT
                    memo[uint32(data, at)[0]] = stack[-1]
                    at += 4
                elif code == 0x68:  # BINGET
                    push(memo[data[at]])
                    at += 1
                elif code == 0x4B:  # BININT1
                    push(data[at])
                    at += 1
                elif code == 0x52:  # REDUCE
                    args = pop()
                    stack[-1] = call(stack[-1], args if type(args) is tuple else _arguments(args))
                elif code == 0x28:  # MARK
                    marks.append(len(stack))
                elif code == 0x74:  # TUPLE
                    push(tuple(self._since_mark()))
                elif code == 0x58 and (end := at + 4 + uint32(data, at)[0]) <= safe_end:  # BINUNICODE
                    push(data[at + 4 : end].decode("utf-8", "surrogatepass"))
                    at = end
                elif code == 0x85:  # TUPLE1
                    stack[-1] = (stack[-1],)
                elif code == 0x86:  # TUPLE2
                    second = pop()
                    stack[-1] = (stack[-1], second)
                elif code == 0x71:  # BINPUT
                    memo[data[at]] = stack[-1]
                    at += 1
                elif code == 0x6A:  # LONG_BINGET
                    push(memo[uint32(data, at)[0]])
                    at += 4
                elif code in _CONSTANTS:
                    push(_CONSTANTS[code])
                elif code in _FIXED_NUMBERS:
                    number = _FIXED_NUMBERS[code]
                    push(number.unpack_from(data, at)[0])
                    at += number.size
                elif code == 0x51:  # BINPERSID
                    stack[-1] = self._meaning.persistent(stack[-1])
                elif code == 0x94:  # MEMOIZE
                    memo[self.memo_length] = stack[-1]
                    self.memo_length += 1
                elif code == 0x2E:  # STOP
                    return pop()
                else:
                    self.position, at = at, at - 1
                    self._step(code)
                    at = self.position
        finally:
            self.position = at

    def _require_operand(self, at: int) -> None:
        if at >= len(self.data) or at + _OPERAND_BYTES.get(self.data[at], 0) >= len(self.data):
            raise PickleCutError(len(self.data) + 1)

    def _step(self, code: int) -> None:
        stack = self.stack
        if code in _COUNTED:
            width, convert = _COUNTED[code]
            stack.append(convert(self._take(int.from_bytes(self._take(width), "little"))))
        elif code in _CONTAINERS:
            stack.append(_CONTAINERS[code]())
        elif code in _LINES:
            stack.append(_LINES[code](self._line()))
        elif code in b"su":  # SETITEM, SETITEMS
            items = self._top(2) if code == ord("s") else self._since_mark()
            _set_items(stack[-1], items)
        elif code in b"ae":  # APPEND, APPENDS
            items = self._top(1) if code == ord("a") else self._since_mark()
            _of_type(stack[-1].list_items if isinstance(stack[-1], Inert) else stack[-1], list).extend(items)
        elif code == 0x87:  # TUPLE3
            stack.append(tuple(self._top(3)))
        elif code == ord("c"):  # GLOBAL
            stack.append(_global(self._line().decode(), self._line().decode()))
        elif code == 0x93:  # STACK_GLOBAL
            stack.append(_global(*(_of_type(part, str) for part in self._top(2))))
        elif code in (0x81, 0x92):  # NEWOBJ, NEWOBJ_EX
            kwargs = _of_type(stack.pop(), dict) if code == 0x92 else {}
            maker, args = self._top(2)
            stack.append(self._meaning.new(_of_type(maker, (Global, Inert)), _arguments(args), kwargs))
        elif code == ord("b"):  # BUILD
            state = stack.pop()
            (_set_state if isinstance(stack[-1], Inert | dict) else self._meaning.set_state)(stack[-1], state)
            self.after_build()
        else:
            self._rare_step(code)

    def _rare_step(self, code: int) -> None:
        stack = self.stack
        if code == 0x80:  # PROTO
            if self._take(1)[0] > 5:
                raise ValueError("its protocol is unknown")
        elif code == 0x95:  # FRAME
            self._take(8)
        elif code == 0x90:  # ADDITEMS
            items = self._since_mark()
            _of_type(stack[-1], set).update(map(safe_key, items))
        elif code == 0x91:  # FROZENSET
            stack.append(frozenset(map(safe_key, self._since_mark())))
        elif code == ord("l"):  # LIST
            stack.append(self._since_mark())
        elif code == ord("d"):  # DICT
            items = self._since_mark()
            stack.append({})
            _set_items(stack[-1], items)
        elif code == ord("p"):  # PUT
            self.memo[int(self._line()[:20])] = stack[-1]
        elif code == ord("g"):  # GET
            stack.append(self.memo[int(self._line()[:20])])
        elif code == ord("0"):  # POP
            stack.pop()
        elif code == ord("1"):  # POP_MARK
            self._since_mark()
        elif code == ord("2"):  # DUP
            stack.append(stack[-1])
        elif code == ord("o"):  # OBJ: an instance of one of Python 2's old classes.
            maker, *args = self._since_mark()
            stack.append(self._meaning.new(_of_type(maker, (Global, Inert)), tuple(args), {}))
        else:
            raise ValueError(f"opcode {code:#04x} is not one that torch.save writes")

    def _take(self, nbytes: int) -> bytes:
        start, self.position = self.position, self.position + nbytes
        if self.position > len(self.data):
            raise PickleCutError(self.position)
        return self.data[start : self.position]

    def _line(self) -> bytes:
        end = self.data.find(b"\n", self.position)
        if end < 0:
            raise PickleCutError(len(self.data) + 1)
        return self._take(end + 1 - self.position)[:-1]

    def _top(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _since_mark(self) -> list[Any]:
        mark = self._marks.pop()
        items = self.stack[mark:]
        del self.stack[mark:]
        return items


def _of_type(value: Any, kind: type | tuple[type, ...]) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"a {type(value).__name__} stands where it cannot")
    return value


def _arguments(args: Any) -> tuple[Any, ...]:
    return args if type(args) is tuple else tuple(_of_type(args, tuple))


def _global(module: str, name: str) -> Global:
    """Protocols up to 2 use the names of Python 2."""
    module, name = NAME_MAPPING.get((module, name), (IMPORT_MAPPING.get(module, module), name))
    return Global(module, name)


def safe_key(key: Any) -> Any:
    """Hashing a tuple recurses in C with no limit, and visits a shared part each time that it occurs."""
    if isinstance(key, tuple):
        level, parts = list(key), 0
        for _ in range(MAX_NESTING):
            parts += len(level)
            if parts + sum(len(part) for part in level if isinstance(part, tuple)) > _MAX_KEY_PARTS:
                break
            level = [inner for part in level if isinstance(part, tuple) for inner in part]
            if not level:
                return key
        raise PickleLimitError(f"{MAX_NESTING} levels or {_MAX_KEY_PARTS:,} parts in one key")
    return key


def _set_items(target: Any, items: list[Any]) -> None:
    mapping = _of_type(target.dict_items if isinstance(target, Inert) else target, dict)
    keys = [key if type(key) is str else safe_key(key) for key in items[::2]]
    mapping.update(zip(keys, items[1::2], strict=True))


def _set_state(target: Any, state: Any) -> None:
    if isinstance(target, Inert):
        target.state = state
        return
    # A state dict's `_metadata`. Other names could hide the dict's own methods.
    attributes = _of_type(state, dict)
    if any(not isinstance(name, str) or hasattr(OrderedDict, name) for name in attributes):
        raise ValueError("an attribute would hide a method of its dict")
    vars(_of_type(target, OrderedDict)).update(attributes)
