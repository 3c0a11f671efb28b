"""`cupy.random`, drawn by NumPy. The numbers are not a GPU's, but a seed repeats them."""

import cupy
import numpy as np

from cupy_stand_in.disguise import class_like
from cupy_stand_in.mirror import compute

_LEGACY = np.random.RandomState(0)


def _draw(generator, name, *arguments, **keywords):
    def host(*arguments, dtype=None, **keywords):
        drawn = getattr(generator, name)(*arguments, **keywords)
        return None if drawn is None else np.asarray(drawn, dtype)

    return compute(f"cupy.random.{name}", host, arguments, keywords)


def _method(name):
    return lambda self, *arguments, **keywords: _draw(self._host, name, *arguments, **keywords)


def _class(real, host, make):
    members = {name: _method(name) for name in dir(real) if name[0] != "_" and callable(getattr(host, name, None))}
    members["__init__"] = lambda self, seed=None: setattr(self, "_host", make(seed))
    return class_like(real)(type("", (), members))


def _function(name):
    return lambda *arguments, **keywords: _draw(_LEGACY, name, *arguments, **keywords)


Generator = _class(cupy.random.Generator, np.random.Generator, np.random.default_rng)
RANDOM = {
    **{name: _function(name) for name in dir(cupy.random) if name[0] != "_" and hasattr(_LEGACY, name)},
    "seed": _LEGACY.seed,
    "default_rng": lambda seed=None: Generator(seed),
    "Generator": Generator,
    "RandomState": _class(cupy.random.RandomState, np.random.RandomState, np.random.RandomState),
}
