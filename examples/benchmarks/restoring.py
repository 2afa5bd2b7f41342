"""Deblurring, filling and enlarging, beside scikit-image and SciPy."""

import resource

import numpy as np
from common import read_photos, run_parts, timed
from scipy import interpolate, ndimage
from skimage import draw, restoration, transform
from skimage.data import page

from sklearn_csc import ConvSparseCoder, GradientFlowDenoiser, restore

RIM = 30


def psnr(result, truth, where=..., peak=255):
    return 10 * np.log10(peak**2 / np.mean((result - truth)[where] ** 2))


def small_photos(data):
    return [x.astype(float) for x in read_photos(data / "grey/Set12") if x.shape == (256, 256)]


def shakes(data):
    return list(np.load(data / "images/motion_kernels.npz").values())


def report(name, rows, *labels):
    means = np.mean(rows, axis=0)
    print(
        name, *(f"{label} {mean:.2f}" for label, mean in zip(labels, means, strict=True)), sep="; "
    )


def deblur(data):
    inside, rng = np.s_[RIM:-RIM, RIM:-RIM], np.random.default_rng(0)
    for sigma in (2.55, 7.65):
        rows = []
        for x, psf in ((x, psf) for x in small_photos(data) for psf in shakes(data)):
            y = ndimage.convolve(x, psf, mode="wrap") + rng.normal(0, sigma, x.shape)
            wieners = (restoration.wiener(y, psf, b, clip=False) for b in np.logspace(-4, 0, 25))
            best = max(psnr(wiener, x, inside) for wiener in wieners)
            cut = restore(y[inside], psf)
            rows.append([psnr(restore(y, psf), x, inside), psnr(cut, x[inside]), best])
        report(f"noise {sigma}", rows, "periodic", "cut, whole", "best Wiener")


def scribbles(shape, rng):
    holes = np.zeros(shape, bool)
    for _ in range(12):
        holes[draw.line(*rng.integers(min(shape), size=4))] = True
    holes = ndimage.binary_dilation(holes)
    holes[:191] |= page()[:, : shape[1]] < ndimage.median_filter(page(), 15)[:, : shape[1]] * 0.7
    return holes


def fill(data):
    rng = np.random.default_rng(0)
    masks = {
        "50% missing": lambda shape: rng.random(shape) < 0.5,
        "80% missing": lambda shape: rng.random(shape) < 0.8,
        "text and scratches": lambda shape: scribbles(shape, rng),
    }
    for name, make in masks.items():
        rows = []
        for x in small_photos(data):
            y = np.where(lost := make(x.shape), np.nan, x)
            ours = restore(y, noise_std=0)
            assert np.array_equal(ours[~lost], x[~lost])
            coded = ConvSparseCoder(nan_policy="omit", random_state=0).fit([y]).reconstruct([y])[0]
            linear = interpolate.griddata(np.argwhere(~lost), x[~lost], np.argwhere(lost))
            lost[lost] = is_inside = ~np.isnan(linear)
            peer = restoration.inpaint_biharmonic(np.nan_to_num(y), np.isnan(y))
            scores = [psnr(result, x, lost) for result in (ours, restore(y), peer, coded)]
            rows.append([*scores, psnr(linear[is_inside], x[lost])])
        report(f"{name}, in the holes", rows, "ours", "blind", "biharmonic", "coder", "linear")


def enlarge(data):
    rows = []
    for x in small_photos(data):
        y = transform.downscale_local_mean(x, 2)
        peer = transform.resize(y, x.shape, order=3, mode="edge", preserve_range=True)
        results = restore(y, upsample=2, noise_std=0), restore(y, upsample=2), peer
        rows.append([psnr(result, x) for result in results])
    report("twice", rows, "ours", "blind", "bicubic")


def tissue(rng, shape=(48, 96, 96)):
    """Nuclei with bright membranes, fibres and beads."""
    places, volume = np.indices(shape).T, np.zeros(shape)
    for _ in range(14):
        radii = np.linalg.norm((places - rng.random(3) * shape) / rng.uniform(5, 13, 3), axis=-1).T
        volume = np.where(radii < 1, rng.uniform(0.15, 0.5) + 0.4 * (radii > 0.8), volume)
    thin = np.zeros(shape)
    for _ in range(12):
        thin[draw.line_nd(*rng.integers(shape, size=(2, 3)))] = 1
    thin[*rng.integers(shape, size=(80, 3)).T] = 3
    return ndimage.gaussian_filter(volume, 0.5) + 4 * ndimage.gaussian_filter(thin, 0.8) + 0.02


def volume(data):
    rng, psf = np.random.default_rng(1), np.zeros((13, 9, 9))
    psf[6, 4, 4] = 1
    psf = ndimage.gaussian_filter(psf, (2, 1.2, 1.2), mode="constant")
    psf /= psf.sum()
    for photons in (20, 200):
        x = photons * tissue(rng)
        y = rng.poisson(ndimage.convolve(x, psf)).astype(np.float32)
        model = GradientFlowDenoiser(psf=psf, random_state=0)
        [ours], seconds = timed(lambda: model.fit_transform([y]))  # noqa: B023
        scores = [psnr(ours, x, peak=x.max())]
        for rim in (0, 12):
            padded, box = np.pad(y, rim, "symmetric"), (slice(rim, -rim or None),) * 3
            counts = (2, 3, 5, 7, 10, 15, 22, 33, 50)
            runs = (restoration.richardson_lucy(padded, psf, n, clip=False) for n in counts)
            scores.append(max(psnr(run[box], x, peak=x.max()) for run in runs))
        report(f"{photons} photons, {seconds:.0f} s", [scores], "ours", "best RL", "mirrored RL")


def cost(data):
    rng, photo = np.random.default_rng(0), read_photos(data / "grey/Set12")[7].astype(np.float32)
    for psf in shakes(data):
        y = ndimage.convolve(photo, psf) + rng.normal(0, 2.55, photo.shape)
        print(f"512², psf of {len(psf)}: {timed(lambda: restore(y, psf), 3)[1]:.2f} s")  # noqa: B023
    colour = read_photos(data / "colour/Set5")[0]
    blurred = ndimage.convolve(colour, psf[..., None], mode="wrap")
    large = np.tile(blurred, (6, 8, 1))[:3000, :4000].clip(8, 247)
    large += rng.integers(8, size=large.shape, dtype=np.uint8)
    seconds = timed(lambda: restore(large, psf, channel_axis=-1, n_jobs=2))[1]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
    print(f"12 megapixels in colour, two threads: {seconds:.0f} s, {peak:.0f} MiB at the peak")


if __name__ == "__main__":
    run_parts(__doc__, deblur, fill, enlarge, volume, cost)
