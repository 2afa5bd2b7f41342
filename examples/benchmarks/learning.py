"""Dictionary learning beside SPORCO, one thread each.

Both sides start from the same atoms. Every dictionary is scored by an exact solve on held-out
data, and each side is timed to within 0.3% of the score that the peer ends at.
"""

import numpy as np
from coding import high_pass
from common import read_photos, run_parts, speed_up, timed
from sporco.dictlrn.cbpdndl import ConvBPDNDictLearn
from threadpoolctl import threadpool_limits

from sklearn_csc import ConvSparseCoder

ROUNDS = (2, 3, 4, 5, 6, 8, 10, 12, 15, 18, 22, 26, 30, 40, 50, 60, 80, 120, 200)


def held_out_objective(atoms, held_out, options):
    coder = ConvSparseCoder(dictionary=atoms, tol=1e-2, **options).fit(held_out)
    codes = coder.encode(held_out)
    return np.sum((held_out - coder.decode(codes)) ** 2) / 2 + coder.beta_ * np.abs(codes).sum()


def compare(peer, runs, start, training, held_out, options):
    """``runs`` maps each of the peer's settings to its (seconds, atoms) along the way."""
    scores = {
        name: [(seconds, held_out_objective(atoms, held_out, options)) for seconds, atoms in run]
        for name, run in runs.items()
    }
    target = 1.003 * min(run[-1][1] for run in scores.values())
    peer_time, setting = min(
        (seconds, name) for name, run in scores.items() for seconds, score in run if score <= target
    )
    ConvSparseCoder(dict_init=start, max_iter=1, **options).fit(training)
    for n_rounds in ROUNDS:
        coder = ConvSparseCoder(dict_init=start, max_iter=n_rounds, random_state=0, **options)
        ours = timed(lambda coder=coder: coder.fit(training), 2)[1]
        if (score := held_out_objective(coder.components_, held_out, options)) <= target:
            break
    else:
        ours = np.inf
    print(
        f"target {target:.2f}: ours {score:.2f} in {ours:.2f} s ({n_rounds} rounds), {peer} "
        f"{peer_time:.1f} s ({setting}), {speed_up(peer_time, ours)}"
    )


def photos(data):
    crops = [
        high_pass(p[:128, :128] / 255)[..., 0] for p in read_photos(data / "grey/Train400")[::20]
    ]
    training, held_out = np.array(crops[::2]), np.array(crops[1::2])
    options = {"beta": 0.1, "beta_scale": "absolute", "baseline": None, "boundary": "circular"}
    start = np.random.default_rng(0).standard_normal((32, 8, 8)).astype(np.float32)
    runs = {}
    for method, atom_options in (("pgm", {"L": 50.0}), ("cns", {"rho": 10.0})):
        settings = ConvBPDNDictLearn.Options(
            {
                "MaxMainIter": 10,
                "CBPDN": {"rho": 5.5, "FastSolve": True, "AutoRho": {"Enabled": False}},
                "CCMOD": atom_options,
            },
            dmethod=method,
        )
        learner = ConvBPDNDictLearn(
            start.T.swapaxes(0, 1), training.transpose(1, 2, 0), 0.1, settings, dmethod=method
        )
        spent, runs[method] = 0.0, []
        for _ in range(20):
            spent += timed(learner.solve)[1]
            runs[method].append((spent, np.moveaxis(learner.getdict().squeeze(), -1, 0).copy()))
    compare("SPORCO", runs, start, training, held_out, options)


if __name__ == "__main__":
    with threadpool_limits(1):
        run_parts(__doc__, photos)
