import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import dense_dictionary

from sklearn_csc._problem import operators
from sklearn_csc._problem.operators import Chain, Dictionary, Mask

SHAPES = [(48,), (24, 18), (12, 12, 18)]


def dictionary(rng, shape, boundary, stride=1):
    """Two maps to two channels, with even and odd sizes."""
    return Dictionary(rng.standard_normal((2, 2, *(4, 3, 2)[: len(shape)])), boundary, stride)


def mask(rng, shape):
    kept = rng.random((1, 2, *shape)) < 0.7
    kept[:, :, *(n // 2 for n in shape)] = True
    return Mask(kept)


def chain(rng, shape):
    last = Dictionary(rng.standard_normal((2, 2, *[2] * len(shape))), "zero", 2)
    return Chain([dictionary(rng, shape, "zero"), last, mask(rng, [n // 2 for n in shape])])


# Each builds an operator whose outputs have two channels and the given spatial shape.
CASES = {
    "zero": lambda rng, shape: dictionary(rng, shape, "zero"),
    "circular": lambda rng, shape: dictionary(rng, shape, "circular"),
    "reflect": lambda rng, shape: dictionary(rng, shape, "reflect"),
    "strided": lambda rng, shape: dictionary(rng, shape, "zero", (2, 3, 1)[: len(shape)]),
    "mask": mask,
    "chain": chain,
}


@pytest.fixture(params=CASES)
def operator(request, shape, rng):
    return CASES[request.param](rng, shape)


def test_every_operator_has_a_case(rng):
    members = [kind for kind in vars(operators).values() if isinstance(kind, type)]
    kinds = {kind for kind in members if hasattr(kind, "adjoint")} - {operators.Operator}
    assert kinds == {type(make(rng, (8,))) for make in CASES.values()}


@pytest.mark.parametrize("shape", SHAPES)
def test_the_adjoint_passes_the_dot_test(operator, shape, rng):
    outputs = rng.standard_normal((3, 2, *shape))
    pulled = operator.adjoint(outputs)
    inputs = rng.standard_normal(pulled.shape)
    assert np.vdot(operator.forward(inputs), outputs) == pytest.approx(np.vdot(inputs, pulled))
    assert pulled.any()


@pytest.mark.parametrize("shape", SHAPES)
def test_an_impulse_is_felt_as_far_as_the_reach(operator, shape):
    impulse = operator.adjoint(np.zeros((1, 2, *shape)))
    place = np.array(impulse.shape[2:]) // 2
    impulse[:, :, *place] = 1
    felt = np.argwhere(operator.forward(impulse).any(axis=(0, 1)))
    assert_allclose(abs(felt - place * operator.stride).max(axis=0), operator.reach)


@pytest.mark.parametrize(
    ("atom", "shape"), [((4,), (16,)), ((3, 2), (12, 8)), ((2, 1, 2), (8, 1, 8))]
)
def test_the_norm_is_the_largest_singular_value(atom, shape, rng):
    atoms = rng.standard_normal((3, 2, *atom))
    largest = np.linalg.norm(dense_dictionary(atoms, shape, "circular"), 2)
    assert Dictionary(atoms, "circular").norm() == pytest.approx(largest, rel=0.02)
