"""What goes into a certificate, and what comes out."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple


class CodeProfile(NamedTuple):
    """Bounds on one layer's true codes, for when the codes themselves are not at hand.

    Attributes
    ----------
    stripe_sparsity : int
        The most non-zeros in a stripe.
    amplitude_range : tuple of float or None, default=None
        The smallest and largest non-zero magnitude. Thresholding needs it.
    patch_sparsity : int or None, default=None
        The most non-zeros in a patch. By default, the most that the stripes allow.
    positive : bool, default=False
        Whether the codes are non-negative.
    """

    stripe_sparsity: int
    amplitude_range: tuple[float, float] | None = None
    patch_sparsity: int | None = None
    positive: bool = False


@dataclass(frozen=True)
class LayerCertificate:
    """What a guarantee says of one layer.

    Attributes
    ----------
    layer : int
        Counted from 1.
    coherence : float
        The dictionary's mutual coherence μ.
    stripe_sparsity : int
        That of the true codes.
    sparsity_bound : float
        What it must stay below.
    reason : str
        Why the layer is not certified; empty if it is.
    beta_interval : tuple of float or None
        Every β strictly between the two is admissible. None if there is none, or no β to choose.
    beta : float or None
        The β for which `error_bound` holds; the greatest, if each atom has its own.
    error_bound : float or None
        On ``Γ_i − Γ̂_i``: in the ℓ2 norm for stability, in the ℓ2,∞ norm for the pursuits. A
        patch is as large as the next layer's atoms, and one position in the last layer.
    entry_bound : float or None
        On each entry of ``Γ_i − Γ̂_i``.
    exact_support : bool
        Whether the non-zeros are guaranteed to be found, and no others.
    """

    layer: int
    coherence: float
    stripe_sparsity: int
    sparsity_bound: float
    reason: str = ""
    beta_interval: tuple[float, float] | None = None
    beta: float | None = None
    error_bound: float | None = None
    entry_bound: float | None = None
    exact_support: bool = False

    @property
    def certified(self) -> bool:
        """Whether the guarantee holds."""
        return not self.reason

    @property
    def margin(self) -> float:
        """How far the stripe sparsity is below its bound. NaN after a layer that failed."""
        return self.sparsity_bound - self.stripe_sparsity

    def __bool__(self) -> bool:
        return self.certified

    def __str__(self) -> str:
        if self.reason:
            return f"layer {self.layer}: not certified, because {self.reason}"
        parts = [
            f"coherence {self.coherence:.3g}",
            f"stripe sparsity {self.stripe_sparsity} < {self.sparsity_bound:.3g}",
        ]
        if self.beta_interval:
            low, high = self.beta_interval
            parts.append(f"beta {self.beta:.3g} (admissible: {low:.3g} to {high:.3g})")
            parts.append("exact support" if self.exact_support else "non-zeros may be missed")
        parts.append(f"error at most {self.error_bound:.3g}")
        return f"layer {self.layer}: certified; {', '.join(parts)}"


@dataclass(frozen=True, repr=False)
class Certificate:
    """A guarantee, layer by layer. It is true if every layer is certified; print it to see why.

    Attributes
    ----------
    guarantee : str
        Its name.
    layers : tuple of LayerCertificate
        Also reached by indexing and iteration.
    """

    guarantee: str
    layers: tuple[LayerCertificate, ...]

    @property
    def certified(self) -> bool:
        """Whether the guarantee holds at every layer."""
        return all(self.layers)

    @property
    def beta(self) -> list[float]:
        """Each layer's β, for an estimator with ``beta_scale="absolute"``.

        Raises a ValueError that gives the reason if a layer has none.
        """
        values = [layer.beta for layer in self.layers if layer and layer.beta is not None]
        if len(values) < len(self.layers):
            raise ValueError(f"This certificate holds no admissible beta.\n{self}")
        return values

    def __bool__(self) -> bool:
        return self.certified

    def __len__(self) -> int:
        return len(self.layers)

    def __getitem__(self, index: int) -> LayerCertificate:
        return self.layers[index]

    def __iter__(self) -> Iterator[LayerCertificate]:
        return iter(self.layers)

    def __repr__(self) -> str:
        verdict = "certified" if self else "not certified"
        return "\n  ".join([f"{self.guarantee}: {verdict}", *map(str, self.layers)])
