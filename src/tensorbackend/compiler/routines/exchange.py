"""The code that passes arrays and sizes through the frame: for library calls, failed checks and savepoints."""

from __future__ import annotations

from collections.abc import Sequence

from tensorbackend.compiler.places import Place
from tensorbackend.compiler.plan import LibraryStep
from tensorbackend.compiler.routines.elements import Elements, lengths
from tensorbackend.compiler.routines.plan import FAILED_CHECK, SAVEPOINT, FrameArray, Request
from tensorbackend.compiler.routines.sizes import Sizes
from tensorbackend.compiler.routines.storage import Storage
from tensorbackend.compiler.routines.writer import Writer
from tensorbackend.kernels.routine import FRAME, Ask, Exit, Leave
from tensorbackend.kernels.scalars import Scalar
from tensorbackend.program.dtypes import INT64
from tensorbackend.program.op import name_of
from tensorbackend.program.program import Node, symbols_read
from tensorbackend.program.respelling import age_of
from tensorbackend.program.sizes import Shape, product
from tensorbackend.program.spec import Spec

_WORD = INT64.itemsize


def put_words(writer: Writer, first: int, values: Sequence[Scalar]) -> None:
    for word, value in enumerate(values, first):
        writer.write([value], FRAME, writer.integer(word))


def get_word(writer: Writer, word: int) -> Scalar:
    return writer.read(INT64, FRAME, writer.integer(word))[0]


def _room_for(writer: Writer, spec: Spec) -> tuple[FrameArray, list[int]]:
    """A tiny array in the frame, and the offset of each element there."""
    count, size = product(spec.shape), spec.dtype.itemsize
    assert isinstance(count, int)
    word = writer.words(-(-count * size // _WORD))
    return FrameArray(spec.dtype, word, spec.ndim, lengths(spec)), [word * _WORD // size + i for i in range(count)]


def by_value(writer: Writer, spec: Spec, elements: Elements) -> FrameArray:
    array, offsets = _room_for(writer, spec)
    for parts, offset in zip(elements, offsets, strict=True):
        writer.write(parts, FRAME, writer.integer(offset))
    return array


def by_reference(writer: Writer, sizes: Sizes, memory: int, place: Place) -> FrameArray:
    dtype, start = place.buffer.dtype, 0
    if (size := writer.memories[memory]) is not None:  # Python cannot see the stack.
        count = size // dtype.itemsize
        elements = [writer.read(dtype, memory, writer.integer(offset)) for offset in range(count)]
        memory, start = FRAME, by_value(writer, Spec(dtype, (count,)), elements).word * _WORD
    strides: Shape = tuple([stride * dtype.itemsize for stride in place.strides])
    numbers = start + place.offset * dtype.itemsize, *place.shape, *strides
    word = writer.words(1 + len(numbers))
    put_words(writer, word, [writer.which(memory), *map(sizes.wrapped, numbers)])
    return FrameArray(dtype, word, len(place.shape), None)


def _request(storage: Storage, node: Node, places: Sequence[Place], results: Sequence[FrameArray] = ()) -> int:
    """`places` has those of the operands that are in memory."""
    writer, sizes, rest = storage.writer, storage.sizes, iter(places)
    operands = []
    for value in node.operands:
        if value in storage.placer.registers:
            operands.append(by_value(writer, storage.specs[value], storage.elements(value)))
        else:
            place = next(rest)
            operands.append(by_reference(writer, sizes, storage.memory(place.buffer), place))
    symbols = sorted(symbols_read(node, storage.specs).difference(node.new_symbols), key=age_of)
    word = writer.words(len(symbols) + len(node.binds))
    put_words(writer, word, [sizes.wrapped(symbol.size) for symbol in symbols])
    writer.requests.append(Request(node, storage.specs, tuple(operands), tuple(symbols), word, tuple(results)))
    return len(writer.requests) - 1


def fail_unless(storage: Storage, holds: Scalar, node: Node) -> None:
    """Python evaluates the check again, for its error."""
    writer = storage.writer
    with writer.when(~holds, is_rare=True):
        if writer.thread is None:
            put_words(writer, FAILED_CHECK, [writer.integer(_request(storage, node, ()) + 1)])
        writer.add(Leave(storage.label))


def save(storage: Storage, step: LibraryStep) -> None:
    writer = storage.writer
    with writer.block() as body:
        storage.label = _request(storage, step.node, step.operands)
        put_words(writer, SAVEPOINT, [writer.integer(storage.label + 1)])
    writer.add(Exit(storage.label, tuple(body)))


def call_python(storage: Storage, step: LibraryStep) -> None:
    writer, node = storage.writer, step.node
    results, cells, tiny = [], [], []
    for buffer in step.results:
        if storage.assign(buffer):
            cells.append(storage.memories[buffer])
            results.append(FrameArray(buffer.dtype, writer.words(1), len(buffer.shape), None))
            put_words(writer, results[-1].word, [writer.which(cells[-1])])
        else:
            array, offsets = _room_for(writer, Spec(buffer.dtype, buffer.shape))
            results.append(array)
            tiny.append((buffer, offsets))
    number = _request(storage, node, step.operands, results)
    writer.add(Ask(number, storage.label, tuple(cells)))
    writer.note(f"library {name_of(node.op)}")
    for buffer, offsets in tiny:
        for position, offset in enumerate(offsets):
            parts = writer.read(buffer.dtype, FRAME, writer.integer(offset))
            writer.write(parts, storage.memories[buffer], writer.integer(position))
    request = writer.requests[number]
    for word, (symbol, _, _) in enumerate(node.binds, request.word + len(request.symbols)):
        storage.sizes.bind(symbol, get_word(writer, word))
