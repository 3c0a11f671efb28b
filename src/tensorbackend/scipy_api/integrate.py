"""`solve_ivp` as a loop that can be compiled. The steps are those of SciPy's own solvers, whose Python is followed.

SciPy's driver cannot be compiled, since it keeps pieces of different lengths in lists.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorbackend.scipy_api.following import Follow, followed
from tensorbackend.tracing import nested
from tensorbackend.tracing.array import implements
from tensorbackend.tracing.trace import CURRENT, refuse


@implements("scipy.integrate.solve_ivp")
def solve_ivp(
    fun: Any,
    t_span: Any,
    y0: Any,
    method: Any = "RK45",
    t_eval: Any = None,
    dense_output: Any = False,
    events: Any = None,
    vectorized: Any = False,
    args: Any = None,
    **options: Any,
) -> Follow:
    is_scipys_class = getattr(getattr(nested.state_of(method), "real", None), "__module__", "").startswith("scipy.")
    method = method.__name__ if is_scipys_class else method
    if type(method) is not str or method not in ("RK23", "RK45", "DOP853") or dense_output or events is not None:
        raise refuse("solve_ivp is compiled only for the explicit methods, without dense_output or events")
    if not isinstance(args, tuple | list | None):
        raise refuse("solve_ivp is compiled only with a tuple for args")
    return Follow(_solve, (fun, t_span, y0, method, t_eval, args, {"vectorized": vectorized, **options}))


@followed
def _solve(fun: Any, t_span: Any, y0: Any, method: str, t_eval: Any, args: Any, options: dict[str, Any]) -> Any:
    from scipy import integrate

    start, end = map(float, t_span)
    times = None if t_eval is None else _checked(np.asarray(t_eval), start, end)
    solver = getattr(integrate, method)(
        fun if args is None else lambda t, y: fun(t, y, *args), start, y0, end, **options
    )
    # Before the first step these are None, which would be one more case of each for the loop to carry.
    solver.t = solver.t_old = solver.h_previous = np.float64(start)
    solver.t_bound, solver.h_abs, solver.y_old = np.float64(end), np.float64(solver.h_abs), solver.y.copy()
    solver.y = solver.y.copy()  # `y0` is often a view, and the loop could not carry that in two variables.
    if times is None:
        t, y = _at_each_step(solver)
        return _result(t, y, solver.nfev, _is_usual(solver.status == "finished"))
    y, done = _at_times(solver, times)
    if _is_usual(solver.status == "finished") and _is_usual(done == len(times)) and _is_usual(done > 0):
        return _result(times.copy(), y, solver.nfev, True)
    t, y = (times[:done].copy(), y[:, :done].copy()) if _is_usual(done > 0) else ([], [])
    return _result(t, y, solver.nfev, _is_usual(solver.status == "finished"))


@followed
def _checked(times: Any, start: Any, end: Any) -> Any:
    if times.ndim != 1:
        raise ValueError("t_eval must be a vector")
    if np.any((times < min(start, end)) | (times > max(start, end))):
        raise ValueError("t_eval has times outside t_span")
    if np.any(np.diff(times) * np.sign(end - start) <= 0) and start != end:
        raise ValueError("t_eval must be in the order in which the times are reached")
    return times


@followed
def _at_each_step(solver: Any) -> tuple[Any, Any]:
    times, states = [np.float64(solver.t)], [solver.y.copy()]
    while solver.status == "running":
        solver.step()
        if solver.status != "failed":
            times.append(np.float64(solver.t))
            states.append(solver.y.copy())
    return np.array(times), np.array(states).T


@followed
def _at_times(solver: Any, times: Any) -> tuple[Any, Any]:
    """Gives the states, and how many of the times were reached."""
    ahead, states, done = times * solver.direction, np.zeros((solver.n, len(times)), solver.y.dtype), 0
    while solver.status == "running":
        solver.step()
        first = done
        while solver.status != "failed" and done < len(times) and ahead[done] <= solver.t * solver.direction:
            done += 1
        if done > first:
            interpolant = solver.dense_output()
            for position in range(first, done):
                states[:, position] = interpolant(times[position])
    return states, done


def _is_usual(condition: Any) -> bool:
    """Decides, so that what follows is traced for that outcome alone, and its shapes do not depend on data."""
    trace = CURRENT.get()
    return bool(condition) if trace is None else trace.root.frontend.flow.suppose(condition)


def _result(t: Any, y: Any, evaluations: Any, has_finished: bool) -> Any:
    from scipy.integrate import OdeSolver
    from scipy.integrate._ivp import ivp

    nested.RECORDS.add(ivp.OdeResult)
    return ivp.OdeResult(
        t=t,
        y=y,
        sol=None,
        t_events=None,
        y_events=None,
        nfev=evaluations,
        njev=0,
        nlu=0,
        status=0 if has_finished else -1,
        message=ivp.MESSAGES[0] if has_finished else OdeSolver.TOO_SMALL_STEP,
        success=has_finished,
    )
