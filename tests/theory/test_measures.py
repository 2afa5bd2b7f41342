import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import dense_dictionary, random_atoms

from sklearn_csc import theory

cases = given(st.integers(0, 10**6), st.integers(1, 3))


def draw_geometry(rng, rank):
    """An atom's shape, a stride, and a signal's shape that holds the atom."""
    size, stride = rng.integers(1, [9, 5, 4][rank - 1], rank), rng.integers(1, 4, rank)
    shape = (-(-size // stride) + rng.integers(0, [12, 4, 2][rank - 1], rank)) * stride
    return (tuple(values.tolist()) for values in (size, stride, shape))


def dense_coherence(atoms, shape, stride):
    D = dense_dictionary(atoms, shape, "circular", stride)
    D /= np.linalg.norm(D, axis=0)
    return np.abs(D.T @ D - np.eye(D.shape[1])).max()


@cases
def test_coherence_equals_the_dense_gram_matrix(seed, rank):
    rng = np.random.default_rng(seed)
    size, stride, shape = draw_geometry(rng, rank)
    atoms = rng.standard_normal((*rng.integers(1, 4, 2), *size))
    found = theory.mutual_coherence(atoms, 0, stride, shape=shape)
    assert found == pytest.approx(dense_coherence(atoms, shape, stride), abs=1e-12)
    roomy = tuple(-(-(2 * n - 1) // s) * s for n, s in zip(size, stride, strict=True))
    found = theory.mutual_coherence(np.moveaxis(atoms, 1, -1), -1, stride)
    assert found == pytest.approx(dense_coherence(atoms, roomy, stride), abs=1e-12)


@cases
def test_local_norms_equal_dense_counts(seed, rank):
    rng = np.random.default_rng(seed)
    size, stride, shape = draw_geometry(rng, rank)
    touches = dense_dictionary(np.ones((2, 1, *size)), shape, "circular", stride)
    codes = rng.standard_normal((2, *np.floor_divide(shape, stride)))
    codes *= rng.random(codes.shape) < 0.3
    stripes = touches.T @ touches > 0
    assert (
        theory.stripe_sparsity(codes, size, stride) == (stripes @ (codes.ravel() != 0) ** 1.0).max()
    )

    patches = dense_dictionary(np.ones((1, 2, *size)), shape, "circular").T
    maps = rng.standard_normal((2, *shape)) * (rng.random((2, *shape)) < 0.3)
    assert theory.patch_sparsity(maps, size) == (patches @ (maps.ravel() != 0)).max()
    assert theory.patch_norm(maps, size) == pytest.approx(
        (patches @ maps.ravel() ** 2).max() ** 0.5
    )


@cases
def test_effective_dictionary_equals_the_matrix_product(seed, rank):
    rng = np.random.default_rng(seed)
    depth = rng.integers(1, 4 if rank == 1 else 3)
    strides = rng.integers(1, 4 if rank == 1 else 3, depth).tolist()
    widths = rng.integers(1, 3, depth + 1)
    sizes = rng.integers(1, [7, 5, 3][rank - 1], (depth, rank))
    layers = [random_atoms(rng, widths[i + 1], widths[i], *sizes[i]) for i in range(depth)]
    step = int(np.prod(strides))
    shape = inner = np.full(rank, step * [12, 4, 1][rank - 1])
    product = np.eye(widths[0] * shape.prod())
    for atoms, stride in zip(layers, strides, strict=True):
        product = product @ dense_dictionary(atoms, inner, "circular", stride)
        inner = inner // stride
    found = theory.effective_dictionary([np.moveaxis(layers[0], 1, -1), *layers[1:]], -1, strides)
    found = dense_dictionary(np.moveaxis(found, -1, 1), shape, "circular", step)
    np.testing.assert_allclose(found, product, atol=1e-12)


def test_grey_atoms_keep_their_layout_and_dtype(rng):
    layers = [random_atoms(rng, 3, 5, 5), random_atoms(rng, 4, 3, 3, 3)]
    found = theory.effective_dictionary([layer.astype(np.float32) for layer in layers])
    assert (found.shape, found.dtype) == ((4, 7, 7), np.float32)


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (theory.mutual_coherence, (np.ones(5),), "stack atoms"),
        (theory.mutual_coherence, (np.zeros((2, 5)),), "all zero"),
        (theory.mutual_coherence, (np.ones((2, 5)), 1), "channel_axis"),
        (theory.mutual_coherence, (np.ones((2, 5)), None, 0), "stride"),
        (theory.stripe_sparsity, (np.ones(5), 3), "one sample"),
        (theory.stripe_sparsity, (np.ones((2, 5)), (3, 3)), "atom_size"),
        (theory.patch_norm, (np.full((2, 5), np.nan), 3), "NaN"),
        (theory.effective_dictionary, ([np.ones((2, 5)), np.ones((2, 3, 5))],), "Dictionary 2"),
    ],
)
def test_bad_input_names_the_cause(function, arguments, message):
    with pytest.raises(ValueError, match=message):
        function(*arguments)
