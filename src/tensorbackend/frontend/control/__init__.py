"""Turns Python's own loops and branches into regions. The rewriter has made each a call of a hook in `flow`.

| Module | Job |
|---|---|
| `flow`, `constructs`, `signals`, `conditions` | The hooks, and what they are given and give |
| `looping`, `sources`, `stepping` | Whether a loop is compiled, unrolled or run by Python, and what it goes through |
| `rolling`, `loops`, `branches`, `bodies`, `isolation` | Tracing a region, again if need be |
| `slots`, `patterns`, `cases`, `merging` | What a region changes, and how that passes through it as values |
| `either` | The shadow of a thing whose type depends on data |
| `growing`, `stacks`, `listing` | That of a list that grows, its rows, and which arrays are in it |
| `callbacks`, `draws`, `lookups`, `folds` | Calls that work inside a region |
"""
