"""The methods of `ConvSparseCoder` that list events and artefacts."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from sklearn.utils import Bunch

from .._inputs import parameters as rules
from .._inputs.atoms import is_textbook
from .._inputs.signals import Signals
from .._models.events.finder import EventFinder
from .._ops.pieces import Piece
from .._ops.tiles import corner
from .coder_base import CODING_POSITIONS, FittedCoder
from .tables import as_table

_EVENT_RULES = {
    "min_amplitude": rules.NONE | rules.NONNEGATIVE,
    "min_snr": rules.AUTO | rules.NONNEGATIVE,
    "min_distance": rules.AUTO | rules.NONNEGATIVE,
    "sampling_rate": rules.NONE | rules.POSITIVE,
    "as_frame": rules.FLAG,
}


class EventSearch(FittedCoder):
    """Matches the atoms to samples, with no use of the codes."""

    def find_events(
        self,
        X: Any,
        min_amplitude: float | None = None,
        min_snr: float | str = "auto",
        min_distance: float | str = "auto",
        sampling_rate: float | None = None,
        as_frame: bool = False,
    ) -> Any:
        """List each occurrence of an atom that stands out of the background, in order.

        Atoms are matched to each sample, strongest first. Neither ``beta`` nor ``algorithm`` has a
        part in that.

        Parameters
        ----------
        X : array-like or list of arrays
            The samples.
        min_amplitude : float or None, default=None
            Leave out events whose amplitude has a smaller magnitude.
        min_snr : float or "auto", default="auto"
            Leave out events with a lower ``snr``. ``"auto"`` expects under one false event in a
            sample of pure noise.
        min_distance : float or "auto", default="auto"
            Of events that are fewer positions apart, keep the strongest. ``"auto"`` does so
            within 0.4 of an atom, unless the events together explain all that is there.
        sampling_rate : float or None, default=None
            Positions for each second, or for each unit of length. It divides ``location``.
        as_frame : bool, default=False
            Return a pandas DataFrame. With several axes it has ``position_0``, ``location_0``, ….

        Returns
        -------
        events : Bunch or DataFrame
            ``sample`` and ``atom``; ``position`` (n_events, n_spatial_axes) of the waveform's
            peak, and ``location``, the same between positions; ``amplitude``, the multiple of
            the atom; ``snr``, that in standard deviations of the background's response to the
            atom; and ``misfit``, the share of the local energy that is left unexplained.
        """
        options = {name: value for name, value in locals().items() if name in _EVENT_RULES}
        rules.check_values(options, _EVENT_RULES)
        limits = (None if isinstance(value, str) else value for value in (min_snr, min_distance))
        _, events = self._list(EventFinder.events, self._read(X), *limits)
        events = events.select(np.lexsort((*events.position.T[::-1], events.sample)))
        events = events.select(np.abs(events.amplitude) >= (min_amplitude or 0))
        return as_table(events._replace(location=events.location / (sampling_rate or 1)), as_frame)

    def find_artefacts(self, X: Any) -> Bunch:
        """List what `find_events` sets aside: dropouts, steps, bursts of noise and glitches.

        Returns
        -------
        artefacts : Bunch
            ``sample``, and the positions ``start`` and ``stop``, as in a slice. For images and
            volumes these two have a column for each axis.
        """
        pieces, found = self._list(EventFinder.artefacts, self._read(X))
        corners = np.array([corner(piece.tile.inner) for piece in pieces])
        found = found.mended([starts[starts > 0] for starts in corners.T])
        if self.n_spatial_axes_ == 1:
            found = found._replace(start=found.start[:, 0], stop=found.stop[:, 0])
        return as_table(found, as_frame=False)

    @property
    def _resolves(self) -> bool:
        is_known = self.dictionary is not None or self._dictionary().atoms[0, 0].size == 1
        return (
            bool(self.positive) and is_known and (self.psf_ is not None or self.n_spatial_axes_ > 1)
        )

    def _list(
        self, method: Callable[..., Any], signals: Signals, *limits: Any
    ) -> tuple[list[Piece], Any]:
        """The pieces, and the rows that an `EventFinder` method gives for them all."""
        by_lasso = self.dictionary is None and not self.by_events_
        finder = EventFinder(
            self._seen(),
            None if self.psf_ is None else self._dictionary().atoms,
            bool(self.positive),
            self.baseline,
            self._background(),
            np.inf if is_textbook(self) else self.peak_,
            self.n_positions_seen_ if by_lasso else np.inf,
            self._resolves,
            *limits,
        )
        batches = self._batches(signals, min(finder.max_positions, CODING_POSITIONS))
        pieces = batches.pieces(finder.tiles)
        parts = list(self._mapper("Searching")(partial(method, finder), pieces))
        return pieces, parts[0]._make(map(np.concatenate, zip(*parts, strict=True)))
