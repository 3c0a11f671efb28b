"""Large transforms of many lines take another library's code, and must give NumPy's results."""

import numpy as np
import pytest

from agreement import check, real


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_large_transforms_agree_and_leave_their_operand_alone(dtype):
    def transforms(x, z):
        spectrum = np.fft.rfft(x, axis=0, norm="ortho")
        return spectrum, np.fft.irfft(z, 101, axis=1), np.fft.ifft2(z), np.fft.fftn(z, (96, 192), (1, 0), "forward")

    x = real(192, 96).astype(dtype)
    check(transforms, (x, x + 1j * x[::-1]))
