"""Train the shipped denoisers. Each takes under an hour on one core.

    python examples/training/train_weights.py grey --data DATA --out sklearn_csc/_weights/grey.npz

DATA holds grey/Train400 and colour/CBSD432. The output file is also the checkpoint: pass
--resume to go on from it. The grey weights had a second run, with --resume --updates 7000
--rate 0.08.
"""

import argparse
from pathlib import Path

import numpy as np
from skimage.io import imread

from sklearn_csc import GradientFlowDenoiser, load, psnr_scorer, save

SETTINGS = {
    "grey": {"n_components": 56, "atom_size": 9, "n_groups": 16, "n_steps": 7, "max_iter": 50_000},
    "colour": {
        "n_components": 72,
        "atom_size": 7,
        "n_groups": 24,
        "n_steps": 6,
        "max_iter": 18_000,
        "channel_axis": -1,
    },
}


def read_photos(folder, grey):
    photos = [imread(path) for path in sorted(folder.iterdir())]
    if grey:
        photos = [p if p.ndim == 2 else np.rint(p @ [0.299, 0.587, 0.114]) for p in photos]
    return [photo.astype(np.uint8) for photo in photos]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=SETTINGS)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--resume", action="store_true")
    parser.add_argument("--updates", type=int, help="instead of the full run's number")
    parser.add_argument("--rate", type=float, default=0.5)
    parser.add_argument("--jobs", type=int, default=1)
    args = parser.parse_args()

    grey = args.kind == "grey"
    photos = read_photos(args.data / "colour/CBSD432", grey)
    if grey:
        photos += read_photos(args.data / "grey/Train400", grey)
    held_out = photos[::32]
    training = [photo for number, photo in enumerate(photos) if number % 32]

    model = load(args.out) if args.resume else GradientFlowDenoiser()
    model.set_params(
        **SETTINGS[args.kind],
        train_noise=(10, 65) if grey else (6, 60),
        batch_size=4,
        learning_rate=args.rate,
        warm_start=args.resume,
        checkpoint=args.out,
        n_jobs=args.jobs,
        random_state=0,
        verbose=1,
    )
    model.set_params(max_iter=args.updates or model.max_iter)
    model.fit(training).set_params(checkpoint=None, verbose=0)
    save(model, args.out)

    rng = np.random.default_rng(0)
    for level in (15, 25, 50):
        noisy = [photo + rng.normal(0, level, photo.shape) for photo in held_out]
        print(f"held out, σ = {level}: {psnr_scorer(model, noisy, held_out):.2f} dB")


if __name__ == "__main__":
    main()
