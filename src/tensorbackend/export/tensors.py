"""StableHLO's ops on tensors of fixed shapes, with the types of their results worked out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tensorbackend.export.module import Tensor, Type, module_of, shape_of, type_of

Index = Tensor | int
"""An int64, which is an int if it is known."""


def emit(name: str, operands: Sequence[Tensor], shape: Sequence[int], /, **attributes: Any) -> Tensor:
    """An op with one result, of its first operand's dtype."""
    return module_of(operands[0]).emit(name, operands, [Type(operands[0].dtype, tuple(shape))], **attributes)[0]


def number(value: Any, like: Tensor, dtype: str | None = None) -> Tensor:
    """`value` if it is a tensor, and otherwise a 0-d constant in the module of `like`, by default of its dtype."""
    return value if isinstance(value, Tensor) else module_of(like).constant(value, dtype or like.dtype)


def full(shape: Sequence[int], x: Tensor) -> Tensor:
    """`x`, which is 0-d unless it has that shape already."""
    return module_of(x).spread(x, tuple(shape))


def positions(like: Tensor, axis: int, shape: Sequence[int] | None = None) -> Tensor:
    """Each element's place along `axis`, by default for the shape of `like`."""
    kind = Type("int64", shape_of(like) if shape is None else tuple(shape))
    return module_of(like).emit("iota", [], [kind], iota_dimension=axis)[0]


def resized(shape: Sequence[int], axis: int, *lengths: int) -> tuple[int, ...]:
    """With those lengths in the place of one."""
    return (*shape[:axis], *lengths, *shape[axis + 1 :])


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x if shape_of(x) == tuple(shape) else emit("reshape", [x], shape)


def transpose(x: Tensor, axes: Sequence[int]) -> Tensor:
    if list(axes) == sorted(axes):
        return x
    return emit("transpose", [x], [shape_of(x)[axis] for axis in axes], permutation=tuple(axes))


def swapped(x: Tensor, first: int, second: int) -> Tensor:
    axes = list(range(len(shape_of(x))))
    axes[first], axes[second] = axes[second], axes[first]
    return transpose(x, axes)


def part(x: Tensor, axis: int, start: int, stop: int, step: int = 1) -> Tensor:
    """`x[start:stop:step]` along `axis`, for ends and a step that are not negative."""
    shape = shape_of(x)
    start, stop, _ = slice(start, max(start, stop)).indices(shape[axis])
    if (length := len(range(start, stop, step))) == shape[axis]:
        return x
    return emit(
        "slice",
        [x],
        resized(shape, axis, length),
        start_indices=resized([0] * len(shape), axis, start),
        limit_indices=resized(shape, axis, stop),
        strides=resized([1] * len(shape), axis, step),
    )


def fit(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Cut short, or padded with zeros, at the far end of each axis."""
    for axis, length in enumerate(shape):
        x = part(x, axis, 0, length)
    if not any(more := [wanted - length for wanted, length in zip(shape, shape_of(x), strict=True)]):
        return x
    none = [0] * len(shape)
    return emit("pad", [x, number(0, x)], shape, edge_padding_low=none, edge_padding_high=more, interior_padding=none)


def concatenate(pieces: Sequence[Tensor], axis: int) -> Tensor:
    length = sum(shape_of(x)[axis] for x in pieces)
    return emit("concatenate", pieces, resized(shape_of(pieces[0]), axis, length), dimension=axis)


def window(x: Tensor, starts: Sequence[Index], shape: Sequence[int]) -> Tensor:
    """One that does not lie inside `x` is moved until it does."""
    x = fit(x, list(map(max, shape, shape_of(x))))
    if shape_of(x) == tuple(shape):
        return x
    return emit("dynamic_slice", [x, *[number(start, x, "int64") for start in starts]], shape, slice_sizes=shape)


def with_window(x: Tensor, starts: Sequence[Index], new: Tensor) -> Tensor:
    new = fit(new, list(map(min, shape_of(new), shape_of(x))))
    return emit("dynamic_update_slice", [x, new, *[number(start, x, "int64") for start in starts]], shape_of(x))


def take(x: Tensor, index: Tensor, axis: int = 0) -> Tensor:
    """As `np.take` in its mode "clip". An empty axis gives zeros."""
    rank, shape = len(shape_of(index)), resized(shape_of(x), axis, *shape_of(index))
    if 0 in shape_of(x) or 0 in shape:
        return full(shape, number(0, x))
    offsets = [at for at in range(len(shape)) if not axis <= at < axis + rank]
    numbers = (
        f"#stablehlo.gather<offset_dims = {offsets}, collapsed_slice_dims = [{axis}], "
        f"start_index_map = [{axis}], index_vector_dim = {rank}>"
    )
    return emit("gather", [x, index], shape, dimension_numbers=numbers, slice_sizes=resized(shape_of(x), axis, 1))


def put(x: Tensor, index: Tensor, new: Tensor, join: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Joins the rows of `new` to those of `x` that a vector names, in any order. A place outside is left out."""
    if 0 in shape_of(x) or 0 in shape_of(new):
        return x
    module, numbers = (
        module_of(x),
        f"#stablehlo.scatter<update_window_dims = {list(range(1, len(shape_of(x))))}, inserted_window_dims = [0], "
        "scatter_dims_to_operand_dims = [0], index_vector_dim = 1>",
    )
    region = module.region([Type(x.dtype)] * 2, lambda old, more: [join(old, more)])
    return module.emit("scatter", [x, index, new], [type_of(x)], region, scatter_dimension_numbers=numbers)[0]


def reduced(x: Tensor, axes: Sequence[int], join: Callable[[Tensor, Tensor], Tensor], identity: Any) -> Tensor:
    module, shape = module_of(x), tuple([length for axis, length in enumerate(shape_of(x)) if axis not in axes])
    region = module.region([Type(x.dtype)] * 2, lambda a, b: [join(a, b)])
    return module.emit("reduce", [x, number(identity, x)], [Type(x.dtype, shape)], region, dimensions=tuple(axes))[0]


def repeat(
    state: Sequence[Tensor], goes_on: Callable[..., Tensor], turn: Callable[..., Sequence[Tensor]]
) -> list[Tensor]:
    """The state after `while goes_on(*state): state = turn(*state)`."""
    module, types = module_of(state[0]), list(map(type_of, state))
    return module.emit(
        "while", state, types, module.region(types, lambda *each: [goes_on(*each)]), module.region(types, turn)
    )
