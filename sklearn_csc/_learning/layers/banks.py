"""A layer's atoms, in banks that each look at the signal in one way."""

from typing import NamedTuple

import numpy as np

from ..._ops.geometry import Shape


class Bank(NamedTuple):
    n_atoms: int
    dilation: int = 1
    is_differenced: bool = False  # the atoms read first differences along the last axis
    channels: tuple[int, ...] | None = None  # all, by default

    def span(self, atom_shape: Shape) -> Shape:
        *leading, last = ((size - 1) * self.dilation + 1 for size in atom_shape)
        return (*leading, last + self.is_differenced)

    def view(self, batch: np.ndarray) -> np.ndarray:
        """The signals from which this bank learns."""
        own = batch if self.channels is None else batch[:, list(self.channels)]
        return np.diff(own, append=own[..., -1:]) if self.is_differenced else own

    def lay_out(self, filters: np.ndarray, atom_shape: Shape, out: np.ndarray) -> None:
        """Write rows of filters round the origin of zeroed atoms that act on the signal itself."""
        compact, extents = filters.reshape(len(filters), -1, *atom_shape), self.span(atom_shape)
        spread = np.zeros((*compact.shape[:2], *extents), filters.dtype)
        step = self.dilation
        spread[:, :, *(slice(0, (size - 1) * step + 1, step) for size in atom_shape)] = compact
        if self.is_differenced:
            spread = np.roll(spread, 1, axis=-1) - spread
        starts = [wide // 2 - own // 2 for wide, own in zip(out.shape[2:], extents, strict=True)]
        channels = slice(None) if self.channels is None else list(self.channels)
        out[:, channels, *map(slice, starts, np.add(starts, extents), strict=True)] = spread


class LayerPlan(NamedTuple):
    """One layer, before learning."""

    banks: tuple[Bank, ...]
    atom_shape: Shape  # before any dilation
    stride: int
    penalty: float  # relative
    atoms: np.ndarray | None = None  # if they are given

    @property
    def n_atoms(self) -> int:
        return sum(bank.n_atoms for bank in self.banks)

    @property
    def span(self) -> Shape:
        return tuple(np.max([bank.span(self.atom_shape) for bank in self.banks], axis=0).tolist())
