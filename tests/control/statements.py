"""Functions of a vector or a matrix, one for each way of writing a loop or a branch."""

import itertools
import math
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

ON_VECTORS, ON_MATRICES = [], []


def on(cases):
    return lambda function: cases.append(function) or function


@on(ON_VECTORS)
def steps_backwards(x):
    total = 0.0
    for i in range(len(x) - 1, 2, -3):
        total = total * 0.5 + x[i]
    return total, i


@on(ON_VECTORS)
def enumerates_zips_and_reverses(x):
    out = np.zeros(len(x))
    for i, (a, b) in enumerate(zip(x, reversed(x[1:]), strict=False), start=1):
        out[i] = out[i - 1] + a * b
    return out


@on(ON_VECTORS)
def finds_or_else(x):
    for i, value in enumerate(x):
        if value < -2.4:
            break
        if value > 0:
            continue
        x[i] = -value
    else:
        return "none"
    return i


@on(ON_VECTORS)
def returns_from_the_inner_loop(x):
    for i in range(len(x)):
        for j in range(i):
            if abs(x[i] + x[j]) < 2e-4:
                return i, j
    return None


@on(ON_VECTORS)
def sorts_by_insertion(x):
    for i in range(1, len(x)):
        key, j = x[i], i - 1
        while j >= 0 and x[j] > key:
            x[j + 1] = x[j]
            j -= 1
        x[j + 1] = key
    return x


@on(ON_VECTORS)
def swaps_elements(x):
    low, high = 0, len(x) - 1
    while True:
        if not low < high:
            break
        x[low], x[high] = x[high], x[low]
        low, high = low + 1, high - 1
    return low


@on(ON_VECTORS)
def starts_from_none(x):
    best = None
    for value in x:
        if value > 2.5 and (best is None or value < best):
            best = value
    return best


@on(ON_VECTORS)
def starts_from_the_int_zero(x):
    total = 0
    for value in x:
        total += value if value > 2.5 else 0
    return total


@on(ON_VECTORS)
def keeps_a_word(x):
    state, changes = "flat", 0
    for a, b in zip(x, x[1:], strict=False):  # noqa: RUF007
        new = "up" if b > a else "down"
        changes += new != state
        state = new
    return state, changes


@on(ON_VECTORS)
def uses_comprehensions(x):
    kept = [v * v for v in x if v > 0]
    return np.array(kept), sum(abs(v) for v in x), max(v for v in x), any(v > 2.5 for v in x), len(kept)


@on(ON_VECTORS)
def slides_a_window(x):
    return np.array([x[max(i - 5, 0) : i + 1].mean() for i in range(len(x))])


@on(ON_VECTORS)
def cuts_where_the_data_say(x):
    start, sums = 0, []
    for i in range(len(x)):
        if x[i] > 1:
            sums.append(x[start : i + 1].sum())
            start = i + 1
    return sums


@on(ON_VECTORS)
def iterates_until_it_converges(x):
    y, error, turns = np.ones_like(x), math.inf, 0
    while error > 1e-10 and turns < 500:
        new = 0.5 * (y + (x * x + 1) / y)
        error, y = np.abs(new - y).max(), new
        turns += 1
    return y, turns


@on(ON_VECTORS)
def swaps_buffers(x):
    old, new = x, np.zeros_like(x)
    for _ in range(len(x)):
        new[1:-1] = 0.5 * (old[2:] + old[:-2])
        old, new = new, old
    return old, new


@on(ON_VECTORS)
def counts_into_bins(x):
    bins = np.zeros(8, int)
    for value in x:
        bins[min(max(int(value * 2) + 4, 0), 7)] += 1
    return bins


@on(ON_VECTORS)
def calls_math(x):
    total = 0.0
    for value in x:
        total += math.sqrt(abs(value)) * math.cos(value) + math.floor(value) + round(value) + math.hypot(value, 2)
    return total


@on(ON_VECTORS)
def looks_things_up(x):
    moves, where = [(0, 1), (1, 0), (0, -1), (-1, 0)], (0, 0)
    for i in range(len(x)):
        dx, dy = moves[(i + (x[i] > 0)) % 4]
        if i % 7 not in (2, 5):
            where = where[0] + dx, where[1] + dy
    return where


@on(ON_VECTORS)
def keeps_counts_in_a_dict(x):
    counts = {"high": 0, "low": 0, "sum": 0.0}
    for value in x:
        if value > 0:
            counts["high"] += 1
        else:
            counts["low"] += 1
        counts["sum"] += value
    return counts


@on(ON_VECTORS)
def keeps_a_history(x):
    u, frames, log = x.copy(), [x.copy()], []
    for step in range(len(x)):
        u[1:] += 0.1 * u[:-1]
        if step % 10 == 0:
            frames.append(u.copy())
            log.append((step, float(u.sum())))
    return np.stack(frames), log


@on(ON_VECTORS)
def reads_the_end_of_its_list(x):
    ys = [0.0]
    for value in x:
        ys.append(0.9 * ys[-1] + value)
    return np.asarray(ys)


@on(ON_VECTORS)
def makes_complex_numbers(x):
    z, turns = 0j, 0
    for value in x:
        z = z * z * 0.1 + complex(value, 0.5)
        turns += abs(z) > 1
    return z, turns


@on(ON_VECTORS)
def mixes_bits(x):
    state = 12345
    for _ in range(len(x)):
        state = (state * 1103515245 + 12345) & 0x7FFFFFFF
        state ^= state >> 7
    return state, divmod(-state, 7)


@on(ON_VECTORS)
def counts_for_ever(x):
    for i in itertools.count():
        if i * i > len(x):
            return i


def clipped(value, limit):
    if value > limit:
        return limit
    if value < -limit:
        return -limit
    return value


@on(ON_VECTORS)
def branches_in_a_helper(x):
    for i in range(len(x)):
        x[i] = clipped(x[i], 1.0)


@dataclass
class Particle:
    x: float
    v: float

    def move(self, force):
        self.v += force - self.x
        self.x += 0.1 * self.v
        if self.x < 0:
            self.x, self.v = -self.x, -self.v


@on(ON_VECTORS)
def changes_attributes(x):
    particle, notes = Particle(1.0, 0.0), SimpleNamespace(top=0.0)
    for force in x:
        particle.move(force)
        notes.top = max(notes.top, particle.x)
    return particle, notes.top


@on(ON_VECTORS)
def replaces_an_object(x):
    particle = Particle(1.0, 0.0)
    for force in x:
        particle = Particle(particle.x + particle.v, particle.v * 0.5 + force)
    return particle


@on(ON_VECTORS)
def changes_a_nonlocal(x):
    calls = 0

    def f(value):
        nonlocal calls
        calls += 1
        return value * value - 2

    low, high = 0.0, 2.0 + abs(x[0])
    while high - low > 1e-9:
        middle = (low + high) / 2
        low, high = (middle, high) if f(middle) < 0 else (low, middle)
    return low, calls


@on(ON_VECTORS)
def runs_two_loops(x):
    total = 0.0
    for value in x:
        total += value
    if total > 0:
        x = -x
    for i in range(len(x)):
        x[i] -= total
    return x


@on(ON_VECTORS)
def fills_a_list(x):
    best, steps = [0] * (len(x) + 1), [None] * len(x)
    for i, value in enumerate(x):
        best[i + 1] = max(best[i], best[i - 1] + value)
        if best[i + 1] > best[i]:
            steps[i] = i
    best[0] = -1.0
    return best, steps, np.array(best)


@on(ON_VECTORS)
def counts_in_a_short_list(x):
    counts = [0, 0, 0]
    for value in x:
        counts[int(value > 0) + int(value > 1)] += 1
    return counts


@on(ON_VECTORS)
def grows_and_changes_a_list(x):
    sums = [0.0]
    for value in x:
        if value > 1:
            sums.append(0)
        sums[-1] += value
    return sums


@on(ON_VECTORS)
def matches_numbers(x):
    for i in range(len(x)):
        match i % 5:
            case 0 | 1:
                x[i] += 1
            case 2 if x[i] > 0:
                continue
            case 3:
                x[i] = 0
            case _:
                x[i] *= 2


@on(ON_VECTORS)
def steps_either_way(x):
    total = 0
    for i, value in enumerate(x):
        step = 2 if value > 0 else -3
        for k in range(i, 20, step):
            total += k
    return total


@on(ON_VECTORS)
def compares_with_a_large_int(x):
    least = 2**63 - 1
    for value in x:
        if float(value) > 2 and float(value) < least:
            least = float(value)
    return least


@on(ON_MATRICES)
def traces_a_path_back(a):
    score, choices = a[0], []
    for row in a[1:]:
        paths = score[:, None] * row
        choices.append(paths.argmax(0))
        score = paths.max(0)
    path = [int(score.argmax())]
    for choice in reversed(choices):
        path.append(int(choice[path[-1]]))
    return path[::-1]


@on(ON_MATRICES)
def eliminates(a):
    for k in range(min(a.shape) - 1):
        pivot = k + np.argmax(np.abs(a[k:, k]))
        if pivot != k:
            a[[k, pivot]] = a[[pivot, k]]
        a[k + 1 :, k] /= a[k, k]
        a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])
    return a


@on(ON_MATRICES)
def goes_through_indices(a):
    out = np.zeros_like(a)
    for i, j in np.ndindex(a.shape):
        out[i, j] = a[i - 1, j] + a[i, (j + 1) % a.shape[1]]
    for i, j in itertools.product(range(1, a.shape[0]), range(a.shape[1])):
        out[i, j] += 0.5 * out[i - 1, j]
    return out


@on(ON_MATRICES)
def writes_through_rows(a):
    for row in a:
        row -= row.mean()
        row[row < 0] = 0
    return [row.sum() for row in a.T]


@on(ON_MATRICES)
def chains_subscripts(a):
    for i in range(1, len(a)):
        for j in range(1, len(a[i])):
            a[i][j] += min(a[i - 1][j], a[i][j - 1], a[i - 1][j - 1])
    return a[-1][-1]


@on(ON_MATRICES)
def nests_comprehensions(a):
    return np.array([[np.dot(p, q) for q in a] for p in a])


@on(ON_MATRICES)
def calls_libraries(a):
    v = np.ones(a.shape[1])
    for _ in range(len(a)):
        v = np.linalg.solve(a.T @ a + np.eye(len(v)) * 50, np.fft.ifft(np.fft.fft(v) * 2).real)
        v /= np.linalg.norm(v)
    return v


@on(ON_MATRICES)
def loops_over_a_tuple_inside(a):
    total = 0.0
    for i in range(a.shape[0]):
        for j in range(a.shape[1]):
            for di, dj in ((0, 1), (1, 0), (0, -1), (-1, 0)):
                if 0 <= i + di < a.shape[0] and 0 <= j + dj < a.shape[1]:
                    total += a[i, j] * a[i + di, j + dj]
    return total
