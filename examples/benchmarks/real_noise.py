"""Blind denoising: real cameras and microscopes, and noise that is not white. No level is given."""

import io
import itertools

import numpy as np
from common import read_photos, run_parts
from PIL import Image
from scipy import ndimage
from skimage import data as photos
from sklearn.decomposition import PCA
from threadpoolctl import threadpool_limits

from sklearn_csc import GradientFlowDenoiser, PatchDenoiser, denoise


def psnr(clean, result):
    error = np.mean((np.asarray(result, float) - clean) ** 2)
    return 10 * np.log10(255**2 / max(error, 255**2 * 1e-6))  # 60 dB at most


def pairs(data, name):
    return list(
        zip(*(read_photos(data / "real" / name / side) for side in ("noisy", "clean")), strict=True)
    )


def blind(image, model="natural"):
    return denoise(image, channel_axis=-1 if image.ndim == 3 else None, model=model)


def real(data):
    for name, model in itertools.product(("polyu", "cc", "fmd"), ("natural", "fast")):
        gains = [psnr(x, blind(y, model)) - psnr(x, y) for y, x in pairs(data, name)]
        print(
            f"{name}, {model}: mean gain {np.mean(gains):+.2f} dB, least {min(gains):+.2f}",
            flush=True,
        )


def jpeg(image, quality):
    file = io.BytesIO()
    Image.fromarray(np.rint(image.clip(0, 255)).astype(np.uint8)).save(
        file, "JPEG", quality=quality
    )
    return np.asarray(Image.open(file), float)


def spoil(x, rng):
    """Yield the name of each kind of noise, the clean image and the noisy one."""
    white, chance = rng.standard_normal(x.shape), rng.random(x.shape)
    rows, columns = np.indices(x.shape) / len(x)
    yield "photons, 30 at the peak", x, rng.poisson(x / 8.5) * 8.5
    yield "photons, 255 at the peak", x, rng.poisson(x).astype(float)
    yield "σ from 5 to 40", x, x + (5 + 35 * columns) * white
    yield "σ = 15, then JPEG 75", x, jpeg(x + 15 * white, 75)
    yield "0.5% hot pixels", x, np.where(chance < 0.005, 255, x + 10 * white)
    yield "5% salt and pepper", x, np.where(chance < 0.05, 255 * (chance < 0.025), x + 10 * white)
    yield "row stripes", x, x + 10 * white + rng.normal(0, 8, (len(x), 1))
    yield "5% quiet rows", x, x + np.where(rows < 0.05, 2, 25) * white
    is_inside = np.maximum(abs(rows - 0.5), abs(columns - 0.5)) < 0.4
    yield "a quiet border", x, x + np.where(is_inside, 25, 2) * white
    disc = np.hypot(rows - 0.5, columns - 0.5) ** 2 < 0.14 / np.pi
    yield "a disc of 14% on zeros", x * disc, (x + 25 * white) * disc


def report(results, reference):
    for name, values in results.items():
        before, after, known = np.mean(values, axis=0)
        print(f"{name}: {before:.2f} to {after:.2f} dB, {after - known:+.2f} from {reference}")


def kinds(data):
    """Each kind beside white noise of the same power, whose level is given, outside any mask."""
    rng, results = np.random.default_rng(0), {}
    for photo in read_photos(data / "grey/Set12"):
        for name, x, y in spoil(photo.astype(float), rng):
            scored = (x != 0) | (y != 0)
            level = np.sqrt(np.mean((y - x)[scored] ** 2))
            images = y, denoise(y), denoise(x + rng.normal(0, level, x.shape), level)
            results.setdefault(name, []).append([psnr(x[scored], u[scored]) for u in images])
    report(results, "white noise")


def hidden_level(data):
    """White noise of 15 that is then clipped or enlarged, beside the best level given by hand."""
    rng, results = np.random.default_rng(0), {}
    for photo in read_photos(data / "grey/Set12"):
        bright = photo + 255 - np.quantile(photo, 0.22)
        noise = rng.normal(0, 15, photo.shape)
        for name, (x, y) in {
            "78% saturated": [u.clip(0, 255) for u in (bright, bright + noise)],
            "enlarged 3 times": [
                ndimage.zoom(u[:170, :170], 3) for u in (1.0 * photo, photo + noise)
            ],
        }.items():
            by_hand = max(psnr(x, denoise(y, level)) for level in (10, 15, 30, 45))
            results.setdefault(name, []).append([psnr(x, y), psnr(x, denoise(y)), by_hand])
    report(results, "the best given level")


def clean(data):
    for name in ("grey/Set12", "grey/BSD68", "colour/Set5"):
        values = [psnr(x, blind(x)) for x in read_photos(data / name)]
        print(f"{name}: mean {np.mean(values):.1f} dB, least {min(values):.1f}", flush=True)
    values = [psnr(x, blind(x)) for x in (photos.astronaut(), photos.coffee(), photos.chelsea())]
    print(f"scikit-image's colour photos: mean {np.mean(values):.1f} dB, least {min(values):.1f}")


def frame_alone(data):
    """Learn from each microscope frame alone, and search for beta with no clean image."""
    gains, losses, grid = [], [], [0.7, 0.85, 1.0, 1.2, 1.4]
    for y, x in pairs(data, "fmd"):
        flow = GradientFlowDenoiser(random_state=0).fit([y])
        results = flow.transform([y]), PatchDenoiser(random_state=0).fit_transform([y])
        gains.append([psnr(x, result[0]) - psnr(x, y) for result in results])
        for model in (flow, GradientFlowDenoiser(model="natural").fit([y])):
            scores = [model.set_params(beta=beta).score([y]) for beta in grid]
            true = [psnr(x, model.set_params(beta=beta).transform([y])[0]) for beta in grid]
            losses.append(max(true) - true[np.argmax(scores)])
        print(
            "gains", np.round(gains[-1], 2), "searches lose", np.round(losses[-2:], 2), flush=True
        )
    print("mean gain: flow {:+.2f} dB, patches {:+.2f}".format(*np.mean(gains, axis=0)))
    means = np.mean(losses[::2]), np.mean(losses[1::2])
    print("mean loss of the search: learned {:.2f} dB, shipped {:.2f}".format(*means))


def bands(data):
    """Thirty bands of a spectral image, beside their principal components, denoised one by one."""
    x = np.load(data / "images/jasper_ridge.npz")["X"][..., 10:190:6].astype(float)
    x *= 255 / x.max()
    for level in (5, 20):
        y = x + np.random.default_rng(0).normal(0, level, x.shape)
        pca = PCA().fit(y.reshape(-1, 30))
        planes = [denoise(p.reshape(x.shape[:2])) for p in pca.transform(y.reshape(-1, 30)).T]
        by_hand = pca.inverse_transform(np.reshape(planes, (30, -1)).T).reshape(x.shape)
        print(f"σ={level}: {psnr(x, blind(y)):.2f} dB; by hand {psnr(x, by_hand):.2f}")


def faint(_):
    """What is left of pure noise, and of faint stars, beside BM3D."""
    import bm3d

    rng = np.random.default_rng(0)
    noise, points = rng.standard_normal((256, 256)), np.zeros((256, 256))
    left = denoise(noise, 0.8).std(), 25 * bm3d.bm3d(noise / 25, 0.8 / 25).std()
    print("pure noise, with σ given 20% too low: {:.2f}σ is left; BM3D {:.2f}σ".format(*left))
    points[16::32, 16::32] = 1
    stars = ndimage.gaussian_filter(points, 1.5)
    stars, aperture = stars / stars.max(), stars > 0.02 * stars.max()
    for ratio in (3, 5):
        y = ratio * stars + noise
        results = denoise(y), 25 * bm3d.bm3d(y / 25, 1 / 25)
        kept = [
            (u[aperture] - np.median(u)).sum() / (ratio * stars[aperture].sum()) for u in results
        ]
        print(
            "stars with a peak of {}σ keep {:.0%} of their flux; BM3D {:.0%}".format(ratio, *kept)
        )


if __name__ == "__main__":
    with threadpool_limits(1):
        run_parts(__doc__, real, kinds, hidden_level, clean, frame_alone, bands, faint)
