"""Pictures of fitted estimators, as scikit-learn displays. They need the ``plot`` extra.

``from_estimator`` computes what a display shows and draws it. ``plot`` draws it again.
"""

from ._atoms import AtomsDisplay
from ._codes import CodesDisplay, EventsDisplay
from ._flow import ActivationDisplay, FlowDisplay
from ._results import BeforeAfterDisplay, ObjectiveDisplay

__all__ = [
    "ActivationDisplay",
    "AtomsDisplay",
    "BeforeAfterDisplay",
    "CodesDisplay",
    "EventsDisplay",
    "FlowDisplay",
    "ObjectiveDisplay",
]
