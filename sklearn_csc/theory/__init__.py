"""The theory of the multi-layer convolutional sparse model, as tools.

Measures describe dictionaries and codes, certificates say whether a recovery is guaranteed and
for which β, and `solve_dcp` attacks the deep coding problem itself. The boundary is circular.
"""

from ._certificates import (
    certify_basis_pursuit,
    certify_stability,
    certify_thresholding,
    certify_uniqueness,
)
from ._deep_coding import DeepCodes, solve_dcp
from ._measures import (
    effective_dictionary,
    mutual_coherence,
    patch_norm,
    patch_sparsity,
    stripe_sparsity,
)
from ._records import Certificate, CodeProfile, LayerCertificate

__all__ = [
    "Certificate",
    "CodeProfile",
    "DeepCodes",
    "LayerCertificate",
    "certify_basis_pursuit",
    "certify_stability",
    "certify_thresholding",
    "certify_uniqueness",
    "effective_dictionary",
    "mutual_coherence",
    "patch_norm",
    "patch_sparsity",
    "solve_dcp",
    "stripe_sparsity",
]
