"""Train the shipped denoisers, on one core each and in this order:

    python train_weights.py grey --data DATA --out WEIGHTS
    python train_weights.py grey_blind --data DATA --out WEIGHTS

and the same for colour and colour_blind, and for all four with fast_ before them. DATA holds
grey/Train400 and colour/CBSD432. A blind model starts from the weights for white noise in WEIGHTS.
The output file is also the checkpoint: pass --resume to go on from it. WEIGHTS is the package's own
folder, sklearn_csc/_weights, since simulating a camera uses the weights for white noise. The
shipped colour_blind took its updates in three runs, the later ones with --resume, a new seed, a
lower rate and a fuller simulation, so a fresh run will come close to it, but not match it.
"""

import argparse
from pathlib import Path

import numpy as np
from scenes import crop, read_photos, spots
from sensors import SHARES, SIZE, simulate

from sklearn_csc import GradientFlowDenoiser, load, psnr_scorer, save

SHAPE = {"atom_size": 5, "n_steps": 4, "n_scales": 3, "guide_width": 48, "n_groups": 12}
FAST_SHAPE = SHAPE | {"n_steps": 2, "guide_width": 24, "n_groups": 8}
FILTERS = {"grey": 32, "colour": 40, "fast_grey": 24, "fast_colour": 32}
RUNS = {  # updates, and the rate
    "grey": (24_000, 0.6),
    "colour": (10_000, 0.7),
    "grey_blind": (45_000, 0.5),
    "colour_blind": (18_500, 0.5),  # 45,000 gain 0.07 dB on cameras, and change clean photos more
    "fast_grey": (36_000, 0.8),
    "fast_colour": (16_000, 0.8),
    "fast_grey_blind": (40_000, 0.6),
    "fast_colour_blind": (20_000, 0.6),
}
N_SIMULATED = {"grey": 7000, "colour": 2400}  # few enough for fit to read them whole


def clean_scenes(photos, rng):
    """The photos, and a sixth as much again of smooth scenes and of spots."""
    count = sum(photo[..., 0].size for photo in photos) // (12 * SIZE**2)
    picks = rng.integers(len(photos), size=2 * count)
    smooth = [crop(photos[pick], SIZE, rng.uniform(2, 8), rng) for pick in picks]
    return [*photos, *smooth[:count], *(spots(scene, rng) for scene in smooth[count:])]


def shrink(model):
    """Half precision is plenty for the guide's wide layers, which are most of the file."""
    for level in model.guide_:
        level.update({name: level[name].astype(np.float16) for name in ("down", "up")})
    model.objective_history_ = model.objective_history_.astype(np.float16)
    return model.set_params(checkpoint=None, verbose=0, warm_start=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=RUNS)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--resume", action="store_true")
    parser.add_argument("--updates", type=int, help="instead of the full run's number")
    parser.add_argument("--rate", type=float, help="instead of the full run's")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    plain, blind = args.name.removesuffix("_blind"), args.name.endswith("_blind")
    kind = plain.removeprefix("fast_")
    path, rng = args.out / f"{args.name}.npz", np.random.default_rng(args.seed)
    photos = read_photos(args.data, kind == "grey")
    held_out = photos[::32]
    training = [photo for number, photo in enumerate(photos) if number % 32]

    shape = SHAPE if plain == kind else FAST_SHAPE
    model = GradientFlowDenoiser(FILTERS[plain], **shape, channel_axis=-1, batch_size=4)
    if args.resume or blind:
        model = load(path if args.resume else args.out / f"{plain}.npz").set_params(warm_start=True)
    model.set_params(
        max_iter=args.updates or RUNS[args.name][0],
        learning_rate=args.rate or RUNS[args.name][1],
        train_noise=None if blind else (0.5 / 255, 65 / 255),
        checkpoint=path,
        random_state=args.seed,
        verbose=1,
    )
    if blind:
        noisy, clean = simulate(training, SHARES[kind], N_SIMULATED[kind], rng)
        model.fit(noisy, clean=clean)
    else:
        model.fit(clean_scenes(training, rng))
    save(shrink(model), path)

    noisy = [photo + rng.normal(0, 25 / 255, photo.shape) for photo in held_out]
    print(f"held out, σ = 25: {psnr_scorer(model, noisy, held_out):.2f} dB")


if __name__ == "__main__":
    main()
