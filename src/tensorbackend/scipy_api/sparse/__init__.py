"""`scipy.sparse`. Traced code holds shadows of SciPy's own objects, and their public methods are ours.

SciPy's Python looks at the pattern all the time, to choose dtypes and to check and prune arrays. Following it would
make the pattern a constant.
"""

from tensorbackend.scipy_api.sparse import construction, linalg, methods  # noqa: F401
