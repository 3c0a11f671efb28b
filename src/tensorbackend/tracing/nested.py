"""Walks nested arguments and results: tuples, lists, dicts and dataclasses, or traced code's shadows of them."""

from __future__ import annotations

import copy
import dataclasses
import operator
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import optree

from tensorbackend.errors import DTypeError
from tensorbackend.program.instances import attribute_names, is_users_dataclass, static_fields
from tensorbackend.tracing.trace import CURRENT, made_current

DICTS = (dict, OrderedDict, defaultdict)
LEAVES: set[type] = {np.ndarray, int, float}
"""The commonest leaves, which need no looking into. `Array` adds itself."""
RECORDS: set[type] = {Counter}
"""Other dicts that traced code may make: all their state is in their items."""


class Shadow:
    """What traced code holds in the place of an object from outside. The front end gives it its behaviour."""

    __slots__ = ()


class Undecided(Shadow):
    """The shadow of one of several objects, of which only the data say which. Its state does each thing for each."""

    __slots__ = ()


def is_undecided(obj: Any) -> bool:
    return issubclass(type(obj), Undecided) and hasattr(state_of(obj), "alternatives")


def state_of(obj: Any) -> Any:
    """What the front end knows of a shadow, which passes every attribute on. None for anything else."""
    return object.__getattribute__(obj, "_shadow_state") if issubclass(type(obj), Shadow) else None


def is_tuple(kind: type) -> bool:
    return kind is tuple or (issubclass(kind, tuple) and hasattr(kind, "_fields") and not is_bunch(kind))


def is_bunch(kind: type) -> bool:
    """Whether it is a named tuple whose `__init__` gives it attributes too, as the results of `scipy.stats` are."""
    is_named = issubclass(kind, tuple) and hasattr(kind, "_fields")
    return is_named and bool(kind.__dictoffset__) and any("__init__" in vars(base) for base in kind.__mro__[:-1])


def bunch(kind: Any, names: Sequence[str], *parts: Any) -> Any:
    """`parts` are its items, and then the attributes that have these names."""
    count = len(parts) - len(names)
    made = tuple.__new__(kind, parts[:count])
    vars(made).update(zip(names, parts[count:], strict=True))
    return made


def parts_of(obj: Any) -> list[Any] | None:
    """What a container holds, with a dict's keys and values in turns. None for anything else, shadows too."""
    kind = type(obj)
    if kind in (list, deque, set) or is_tuple(kind):
        return list(obj)
    if is_bunch(kind):
        return [*obj, *vars(obj).values()]
    if kind in DICTS or kind in RECORDS:
        return [part for pair in obj.items() for part in pair]
    return [obj.start, obj.stop, obj.step] if kind is slice else None


def refill(container: Any, parts: Iterable[Any]) -> Any:
    """Give a mutable container other contents."""
    parts = list(parts)
    container.clear()
    if isinstance(container, dict):
        container.update(dict(zip(parts[::2], parts[1::2], strict=True)))
    else:
        (container.update if isinstance(container, set) else container.extend)(parts)
    return container


def are_identical(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def mapped(change: Callable[[Any], Any], tree: Any, *, opens: bool = True, copies: bool = False) -> Any:
    """`tree` with `change` applied to each leaf. A container in which nothing changes is kept, unless `copies`.

    With `opens`, the shadow of a list or a dict is read whole, and gives a plain one. Otherwise it is a leaf.
    """
    if opens and (state := state_of(tree)) is not None:
        tree = state.opened(tree)
    if (parts := parts_of(tree)) is None:
        return change(tree)
    kind, new = type(tree), list(parts)
    for position in range(1, len(parts), 2) if issubclass(kind, dict) else range(len(parts)):
        new[position] = mapped(change, parts[position], opens=opens, copies=copies)
    if not copies and are_identical(new, parts):
        return tree
    if kind is slice:
        return slice(*new)
    if is_bunch(kind):
        return bunch(kind, tuple(vars(tree)), *new)
    return tuple.__new__(kind, new) if issubclass(kind, tuple) else refill(copy.copy(tree), new)


def leaves(tree: Any, *, opens: bool = True) -> list[Any]:
    found: list[Any] = []

    def note(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    mapped(note, tree, opens=opens)
    return found


def opened(tree: Any) -> Any:
    """`tree` with plain lists and dicts."""
    return mapped(lambda leaf: leaf, tree)


def of_one_type(tree: Any) -> Any:
    """For what becomes a value. A number whose type depends on data, as a sum that starts from 0, gets the widest."""
    return mapped(lambda leaf: state_of(leaf).widest(leaf) if is_undecided(leaf) else leaf, tree, opens=False)


def attributes_of(obj: Any) -> dict[str, Any] | None:
    """What an instance of a user's dataclass holds, or its shadow. None for anything else."""
    kind = getattr(state := state_of(obj), "kind", type(obj))
    if not is_users_dataclass(kind):
        return None
    is_traced = hasattr(state, "attribute_names")
    names = state.attribute_names(obj) if is_traced else attribute_names(getattr(state, "real", obj))
    return {name: getattr(obj, name) for name in names}


@dataclasses.dataclass
class _Instance:
    """A dataclass as optree sees it. Users' own classes stay out of its registry."""

    kind: type
    attributes: dict[str, Any]
    static: tuple[tuple[str, Any], ...]


def instance(kind: type, attributes: dict[str, Any]) -> Any:
    """Its `__init__` is not run: that may check, or work out again, what a gradient has no reason to satisfy."""
    trace = CURRENT.get()
    made = object.__new__(kind) if trace is None or not trace.root.frontend else trace.root.frontend.instance(kind)
    for name, value in attributes.items():
        object.__setattr__(made, name, value)
    return made


def _instance(form: tuple[Any, ...], values: Iterable[Any]) -> Any:
    kind, names, *static = form
    return instance(kind, dict([*zip(names, values, strict=True), *static]))


_NAMESPACE = "tensorbackend"
optree.register_pytree_node(
    _Instance,
    lambda node: (node.attributes.values(), (node.kind, tuple(node.attributes), *node.static), tuple(node.attributes)),
    _instance,
    path_entry_type=optree.GetAttrEntry,
    namespace=_NAMESPACE,
)

IsLeaf = Callable[[Any], bool] | None
"""Says which dataclasses are to stay whole."""


def _as_nodes(tree: Any, is_leaf: IsLeaf = None) -> Any:
    if type(tree) in LEAVES or (type(tree) is tuple and LEAVES.issuperset(map(type, tree))):
        return tree

    def node(leaf: Any) -> Any:
        if (is_leaf and is_leaf(leaf)) or (attributes := attributes_of(leaf)) is None:
            return leaf
        kind = getattr(state_of(leaf), "kind", type(leaf))
        static = tuple([(name, attributes.pop(name)) for name in static_fields(kind)])
        return _Instance(kind, _as_nodes(attributes, is_leaf), static)

    return mapped(node, tree if CURRENT.get() is None else of_one_type(tree))


def flatten(tree: Any, *, none_is_leaf: bool = False, is_leaf: IsLeaf = None) -> tuple[list[Any], optree.PyTreeSpec]:
    """The leaves, in the order that programs and files use, and how to nest others like them. It opens dataclasses."""
    return optree.tree_flatten(_as_nodes(tree, is_leaf), none_is_leaf=none_is_leaf, namespace=_NAMESPACE)


def rebuilt(change: Callable[[Any], Any], tree: Any) -> Any:
    """As `mapped`, but through dataclasses too."""
    before, nesting = flatten(tree)
    after = list(map(change, before))
    return tree if are_identical(before, after) else nesting.unflatten(after)


def sharing(given: Any, own: Any, is_new: Callable[[Any], bool]) -> Any:
    """`own` is a copy of `given` but for some new leaves. Each part that holds none becomes that of `given` again."""
    if own is given or is_new(own):
        return own
    parts: Any = attributes_of(own)
    get, put = (operator.getitem, operator.setitem) if parts is None else (getattr, object.__setattr__)
    if parts is None and isinstance(own, list | dict | deque | tuple):
        parts = own if isinstance(own, dict) else dict(enumerate(own))
    if parts is None:
        return given
    before = [get(given, key) for key in parts]
    after = [sharing(old, part, is_new) for old, part in zip(before, parts.values(), strict=True)]
    if are_identical(before, after):
        return given
    if isinstance(own, tuple):
        return own if are_identical(own, after) else tuple.__new__(type(own), after)
    for key, part in zip(list(parts), after, strict=True):
        put(own, key, part)
    return own


def leaves_like(nesting: optree.PyTreeSpec, tree: Any, what: str) -> list[Any]:
    try:
        return nesting.flatten_up_to(_as_nodes(tree))
    except ValueError:
        raise DTypeError(f"the {what} must be nested as {_shown(nesting)}, not as {_shown(flatten(tree)[1])}") from None


def _shown(nesting: optree.PyTreeSpec) -> str:
    with made_current(None):
        return repr(nesting.unflatten([...] * nesting.num_leaves)).replace("Ellipsis", "*")


def in_dataclass(nesting: optree.PyTreeSpec) -> list[bool]:
    """For each leaf, whether it lies in one."""
    if not nesting.namespace:
        return [False] * nesting.num_leaves
    return [any(entry.type is _Instance for entry in accessor) for accessor in nesting.accessors()]


class Template(NamedTuple):
    """A nested value with holes for its numbers. What else a dataclass holds, such as a name, stays as it is."""

    nesting: optree.PyTreeSpec
    fixed: dict[int, Any]
    """By its position among all the leaves, each that is no hole."""

    @classmethod
    def of(cls, tree: Any, is_hole: Callable[[Any], bool]) -> tuple[list[Any], Template]:
        """What the holes held, and the template. Outside dataclasses every leaf is a hole."""
        found, nesting = flatten(tree)
        if not nesting.namespace:
            return found, cls(nesting, {})
        pairs = enumerate(zip(found, in_dataclass(nesting), strict=True))
        template = cls(nesting, {place: leaf for place, (leaf, is_inside) in pairs if is_inside and not is_hole(leaf)})
        return template._holes(found), template

    @property
    def places(self) -> list[int]:
        """The positions of the holes among all the leaves."""
        return self._holes(list(range(self.nesting.num_leaves)))

    def filled(self, values: Iterable[Any]) -> Any:
        given = iter(values)
        places = range(self.nesting.num_leaves)
        return self.nesting.unflatten([self.fixed[place] if place in self.fixed else next(given) for place in places])

    def leaves_of(self, tree: Any, what: str) -> list[Any]:
        """What another value has in the holes."""
        return self._holes(leaves_like(self.nesting, tree, what))

    def names(self, root: str) -> list[str]:
        """For errors: an expression for each hole."""
        return self._holes([accessor.codify(root) for accessor in self.nesting.accessors()])

    def _holes(self, items: list[Any]) -> list[Any]:
        return [item for place, item in enumerate(items) if place not in self.fixed]
