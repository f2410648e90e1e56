"""Spectra and the complex values between them, beside eager PyTorch: values and gradients."""

import pytest
import torch
from torch import fft

import staticgraph as sg
from staticgraph.importers.torch.operators import COMPLEX_CONVERTERS, CONVERTERS
from staticgraph.importers.torch.operators.complex_values import LINEAR, PRODUCTS
from tests.torch_import.samples import Formula, assert_agrees

WINDOW = torch.hann_window(6, dtype=torch.float64)


def parts(*zs):
    return [part for z in zs for part in (z.real, z.imag)]


def spectral_layer(x):
    """As in a Fourier neural operator."""
    weights = torch.view_as_complex(x[:, :3, :6].reshape(2, 3, 3, 2))
    spectrum = torch.zeros(2, 2, 7, dtype=torch.cdouble)
    spectrum[:, :, :3] = torch.einsum("bix,oix->box", fft.rfft(x[:, :3])[:, :, :3], weights)
    return [fft.irfft(spectrum, n=12)]


def low_pass(x):
    spectrum = fft.rfft(x)
    spectrum[..., 4:] = 0
    return [fft.irfft(spectrum.mul_(2))]


def arithmetic(x):
    z, w = fft.fft(x), torch.complex(x, x.flip(0))
    sums = z + x, 2j - w, z / w, x / w, z / (1 + 2j), w / 3, z * w.conj(), -z * 1j, z**3, (1j * x).exp(), z @ w.mH
    return parts(*sums, torch.polar(x.abs(), x), z.sum(), w.mean(1), z.cumsum(1), torch.where(x > 0, z, 0))


def movement(x):
    z = fft.rfft(x)
    moved = fft.fftshift(z), z.mT.reshape(-1), z[0, [2, 0]], torch.cat([z, x], -1), torch.stack([*z.chunk(2, 1)])
    return parts(*moved, torch.nn.functional.pad(z, (1, 2)), torch.ones_like(z), x.to(torch.cdouble))


FORMULAS = {
    "complex": lambda x: parts(fft.fft(x, 7, 1), fft.ifft(x, norm="ortho"), fft.fft2(x), fft.ifftn(fft.fft(x) + 1j)),
    "real": lambda x: [*parts(fft.rfft(x, 9), fft.rfftn(x, norm="forward"), fft.ihfft2(x)), fft.hfft(x, norm="ortho")],
    "a convolution": lambda x: [fft.irfft2(fft.rfft2(x) * fft.rfft2(x[0], s=(4, 12)), s=(4, 11))],
    "magnitudes": lambda x: [fft.fft(x).abs(), torch.complex(x, x.roll(1)).angle(), torch.view_as_real(fft.rfft(x))],
    "silence": lambda x: [fft.rfft(x * 0).abs(), fft.rfft(x * 0).angle() * 0, fft.rfft(x * 1e200).abs() / 1e200],
    "stft": lambda x: [
        torch.stft(x[0], 8, 3, 6, WINDOW, return_complex=True).abs() ** 2,
        *parts(torch.stft(x[0, 0], 6, window=WINDOW, center=False, onesided=False, return_complex=True)),
        torch.stft(x[1], 7, 2, 6, WINDOW, pad_mode="constant", normalized=True, return_complex=True).real,
    ],
    "a spectral layer": spectral_layer,
    "a low pass": low_pass,
    "istft": lambda x: [torch.istft(torch.stft(x[0], 6, 2, window=WINDOW, return_complex=True) * 1j, 6, 2, 6, WINDOW)],
    "arithmetic": arithmetic,
    "movement": movement,
}


@pytest.fixture
def x():
    return torch.randn(2, 4, 12, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("name", FORMULAS)
def test_formulas(name, x):
    assert_agrees(FORMULAS[name], x)


def test_the_batch_and_the_samples_may_be_free(x):
    def power(x):
        return [torch.stft(x, 8, 3, 6, WINDOW, return_complex=True).abs() ** 2, fft.irfft(fft.rfft(x))]

    assert_agrees(power, x.reshape(4, 24), ("numpy", "native"), example=x.reshape(8, 12)[:3].clone())


def test_a_step_may_return_the_parts_of_one_spectrum(x):
    def step(x):
        return parts(fft.rfft(x))

    torch.testing.assert_close(sg.compile_torch(step, backend="numpy")(x), step(x))


def test_each_row_that_works_by_parts_has_a_real_one():
    names = " ".join([*LINEAR.values(), PRODUCTS]).split()
    assert [name for name in names if name not in CONVERTERS or name not in COMPLEX_CONVERTERS] == []


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(context, z):
        return z * 2

    @staticmethod
    def backward(context, gy):
        return gy * 2


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (fft.fft, "complex value leaves"),
        (lambda x: torch.view_as_complex(x.view(-1, 2)), "complex value leaves"),
        (lambda x: fft.fft(x).sin().real, "sin.*complex value"),
        (lambda x: fft.fft(x) == 0, "eq.*complex value"),
        (lambda x: fft.fft(x).bool(), "complex value"),
        (lambda x: (fft.fft(x) ** 0.5).real, "power"),
        (lambda x: torch.add(x, fft.fft(x), alpha=1j).real, "complex factor"),
        (lambda x: (z := fft.fft(x), z.real.mul_(2), z.abs())[2], "writing through"),
        (lambda x: Doubled.apply(fft.fft(x)).abs(), "autograd.Function takes"),
    ],
)
def test_what_is_refused(formula, message, x):
    with pytest.raises(sg.ArgumentError, match=message):
        model = sg.from_torch(Formula(lambda x: [formula(x)]), x.requires_grad_())
        model(*model.inputs)


@pytest.mark.parametrize("solver", [torch.linalg.cholesky, torch.linalg.inv, lambda a: torch.linalg.solve(a, a)])
def test_a_matrix_that_pytorch_refuses_is_refused(solver):
    step = sg.compile_torch(lambda a: solver(a))
    torch.testing.assert_close(step(2 * torch.eye(3)), solver(2 * torch.eye(3)))
    with pytest.raises(torch.linalg.LinAlgError):
        solver(torch.ones(3, 3))
    with pytest.raises(sg.Error, match="can be factored"):
        step(torch.ones(3, 3))
