import numpy as np
import pytest

from tests.oracle import case, check, check_refused, const, formula, node, normal, table


def as_complex(x):
    return x.astype(np.float64) @ np.array([1, 1j][: x.shape[-1]])


def as_pairs(z):
    return np.stack([z.real, z.imag], -1).astype(np.float32)


@pytest.mark.parametrize("length", [1, 400, 1024, 521, 2 * 523, 1 << 19])
def test_transforms_of_any_length_are_accurate(length):
    result = node("DFT", normal(1, length, 2, scale=length**-0.5))
    oracle = formula(lambda x: as_pairs(np.fft.fft(as_complex(x))))
    check(result, oracle=oracle, tolerance=(1e-5, 5e-5))  # long ones go on matrices, in parts


@pytest.mark.parametrize("length", [6, 9, 20, 600])
def test_real_transforms_cut_or_pad_their_input(length):
    forward = node("DFT", normal(7, 2, 1), length, 0, onesided=1)
    backward = node("DFT", normal(7, 2, 2), length, 0, onesided=1, inverse=1)

    def oracle(signal, spectrum):
        restored = np.fft.irfft(as_complex(spectrum), length, 0)
        return as_pairs(np.fft.rfft(signal[..., 0], length, 0)), np.float32(restored[..., None])

    check(forward, backward, oracle=formula(oracle))


SIGNALS = {
    "inverse": case(node("DFT", normal(2, 3, 8, 2), axis=2, inverse=1), opset=17),
    "stft-open": case(
        node("STFT", normal(2, "n", 1), 5, const(normal(16))), sizes=[{"n": 16}, {"n": 83}]
    ),
    "stft-complex": node("STFT", normal(1, 40, 2), 3, None, 8, onesided=0),
    "mel": node("MelWeightMatrix", 40, 512, 16000, 20.0, 7600.0),
}


@table(SIGNALS)
def test_signal(row):
    row.check()


def test_weak_bins_survive_half_precision():
    tone = 1e-3 * np.sin(np.arange(2000) * 0.3).astype(np.float32)[None, :, None]
    spectrum = node("STFT", tone, 16, const(np.hanning(64).astype(np.float32)))
    decibels = node("Log", node("ReduceSumSquare", spectrum, [3]))
    check(decibels, precision="fp16")


def test_refusals():
    check_refused(node("DFT", normal(1, 4, 1), 1 << 40), "past the limit")
    check_refused(node("DFT", normal(1, 4, 2), onesided=1), "needs a real signal")
    check_refused(node("STFT", normal(1, 4, 1), 0, None, 2), "steps of 0")


def test_a_negative_mean_has_the_phase_of_plus_pi():
    """The test on the imaginary part is the one that PyTorch exports for atan2."""
    spectrum = node("STFT", np.full((1, 40, 1), -0.03, np.float32), 5, None, 20)
    imaginary = node("Gather", node("Gather", spectrum, 0, axis=2), 1, axis=2)
    check(node("Greater", imaginary, 0.0))
