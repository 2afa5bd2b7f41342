"""Train the shipped weights with which `restore` ends a deblurring, on one core each:

    python train_finishing.py grey --data DATA --out WEIGHTS

and the same for colour. They start from the weights for white noise in WEIGHTS, and learn from what
the rounds with those leave of simulated images. So train them again if the rounds change. Weights
that are trained for every round meet their own errors, and do worse.
"""

import argparse
from pathlib import Path

import numpy as np
from scenes import crop, log_uniform, read_photos, spots
from scipy import ndimage
from sensors import jpeg
from train_weights import shrink

from sklearn_csc import load, save
from sklearn_csc._models.flow.running import BatchDenoiser, OwnFlow
from sklearn_csc._models.noise.policy import NoisePolicy
from sklearn_csc._models.restoring.families import find_families
from sklearn_csc._models.restoring.optics import Optics
from sklearn_csc._models.restoring.rounds import FINISHING_WEIGHT, restore_scene
from sklearn_csc._ops.threads import run_serially
from sklearn_csc._ops.tiles import split_tiles

SIZE = 96  # of an observed frame
RUNS = {"grey": (3000, 10_000), "colour": (1800, 6000)}  # frames, and updates


def shake(rng):
    """The path of an unsteady hand, or a straight one."""
    turns = rng.standard_normal((200, 2)).cumsum(axis=0) * log_uniform(rng, 0.01, 1)
    path = (rng.standard_normal(2) + turns - turns.mean(axis=0) * rng.random()).cumsum(axis=0)
    path -= path.mean(axis=0)
    path *= rng.uniform(2, 12) / np.abs(path).max()
    psf = np.histogram2d(*path.T, 29, [(-14.5, 14.5)] * 2)[0]
    return ndimage.gaussian_filter(psf, rng.uniform(0.3, 0.7))


def lens(rng):
    """A Gaussian or a disc, round or oval."""
    angle, widths = rng.uniform(0, np.pi), log_uniform(rng, 0.5, 3.5) * rng.uniform(0.7, 1.2, 2)
    turn = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    radii = np.linalg.norm((np.indices((29, 29)).T - 14) @ turn / widths, axis=-1)
    if rng.random() < 0.3:
        return np.clip((1.8 - radii) * widths.mean() + 0.5, 0, 1)
    return np.exp(-(radii**2) / 2) * (radii < 3.5)


def simulate(photo, rng):
    """A scene, its optics, the frame that they give, and the level of its noise."""
    psf = (shake if rng.random() < 0.55 else lens)(rng)
    optics = Optics.of(psf / psf.sum(), 2 if rng.random() < 0.08 else 1)
    blur = optics.blur((SIZE // optics.block,) * 2)
    zoom = 1 if rng.random() < 0.75 else rng.uniform(1, 3)
    scene = crop(photo, max(blur.scene_shape), zoom, rng)
    scene = spots(scene, rng) if rng.random() < 0.07 else scene
    scene = np.moveaxis(scene, -1, 0)[None, :, : blur.scene_shape[0], : blur.scene_shape[1]]
    frame, level = blur.forward(scene.astype(np.float32)), log_uniform(rng, 0.7, 20) / 255
    kind = rng.random()
    spread = level * (np.sqrt(frame.clip(0) / frame.mean() + 0.05) if kind < 0.12 else 1)
    frame = frame + spread * rng.standard_normal(frame.shape)
    if kind > 0.9 and frame.max() < 1.2:
        stored = jpeg(np.moveaxis(frame[0], 0, -1), int(rng.integers(75, 98)), rng)
        frame, clean = np.moveaxis(stored, -1, 0)[None], blur.forward(scene)
        spread = 1.1 * np.std(frame - clean)
    if rng.random() < 0.05:
        frame[:, :, rng.random(frame.shape[2:]) < rng.uniform(0, 0.5)] = np.nan
    # A measured level is never exact.
    told = np.broadcast_to(spread * rng.uniform(0.93, 1.07), frame.shape)[0]
    return scene, optics, frame.astype(np.float32), told if np.ndim(spread) else told[:, 0, 0]


def unfinished(flow, photo, rng):
    """What the finishing flow would be given, and the scene, both in its units."""
    scene, optics, frame, level = simulate(photo, rng)
    denoiser = BatchDenoiser(OwnFlow(flow), NoisePolicy(level), 1.0)
    [family] = find_families(denoiser, denoiser.policy.prepare(frame), optics, run_serially)
    [tile], blur = split_tiles(frame.shape[2:], frame.size), optics.blur(frame.shape[2:])
    evidence = family.evidence(tile, 1.0)
    [rough] = restore_scene(evidence, blur, family.schedule, family.priors, 1, run_serially)
    truth = (scene - family.origins[..., None, None]) / family.units[..., None, None]
    pair = np.concatenate([evidence.pull(blur, rough, FINISHING_WEIGHT), truth])
    return np.moveaxis(pair[:, :, *blur.frame], 1, -1).astype(np.float32)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=("grey", "colour"))
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()

    photos, rng = read_photos(args.data, args.kind == "grey"), np.random.default_rng(0)
    model = load(args.out / f"{args.kind}.npz")
    flow, (n_frames, n_updates) = model._flow(), RUNS[args.kind]
    picks = rng.integers(len(photos), size=n_frames)
    pairs = np.array([unfinished(flow, photos[pick], rng) for pick in picks])
    model.set_params(warm_start=True, train_noise=None, noise_std=1, random_state=0)
    model.set_params(max_iter=n_updates, learning_rate=0.35, verbose=1)
    model.fit(pairs[:, 0], clean=pairs[:, 1])
    save(shrink(model), args.out / f"{args.kind}_finishing.npz")


if __name__ == "__main__":
    main()
