"""Matplotlib draws our eager arrays as it draws NumPy's."""

import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from libraries.cases import real
from tensorbackend import array_api as xp

PLOTS = {
    "bars": lambda axes, x, table: axes.bar(x, x * x, yerr=x / 5),
    "one box for each column": lambda axes, x, table: axes.boxplot(table),
    "image": lambda axes, x, table: axes.imshow(table, vmax=table.max()),
}


@pytest.mark.parametrize("case", PLOTS)
def test_the_same_picture(case):
    def picture(convert):
        canvas = FigureCanvasAgg(figure := Figure((2, 2), dpi=30))
        PLOTS[case](axes := figure.add_subplot(), convert(np.arange(1.0, 5)), convert(real(5, 3)))
        axes.set_axis_off()
        canvas.draw()
        return np.array(canvas.buffer_rgba())

    np.testing.assert_array_equal(picture(xp.asarray), picture(np.asarray))


def test_numpy_takes_over_where_objects_or_dates_come_in():
    x = xp.asarray([1, 2])
    assert [part.tolist() for part in np.broadcast_arrays(x, None)] == [[1, 2], [None, None]]
    assert np.where(x > 1, "b", "a").tolist() == ["a", "b"]
    assert np.multiply(x, np.array(2, dtype=object)).tolist() == [2, 4]
