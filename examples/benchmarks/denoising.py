"""Denoising: mean PSNR with unclipped Gaussian noise on 0 to 255 and the output clipped."""

import itertools
from functools import partial

import numpy as np
from common import read_ecg, read_photos, run_parts, speed_up, timed
from skimage.restoration import denoise_wavelet
from sklearn.model_selection import GridSearchCV
from threadpoolctl import threadpool_limits

from sklearn_csc import GradientFlowDenoiser, PatchDenoiser, denoise


def add_noise(clean, level):
    rng = np.random.default_rng(0)
    noises = [rng.standard_normal(photo.shape) for photo in clean]
    return [photo + level * noise / noise.std() for photo, noise in zip(clean, noises, strict=True)]


def psnr(clean, results):
    errors = [np.mean((np.clip(u, 0, 255) - x) ** 2) for x, u in zip(clean, results, strict=True)]
    return np.mean(10 * np.log10(255**2 / np.maximum(errors, 255**2 * 1e-6)))  # 60 dB at most


def test_set(data, name):
    return [photo.astype(float) for photo in read_photos(data / name)]


def shipped(data):
    for name in ("Set12", "BSD68"):
        clean = test_set(data, f"grey/{name}")
        for level in (15, 25, 50):
            noisy = add_noise(clean, level)
            known, blind = (
                psnr(clean, [denoise(y, std) for y in noisy]) for std in (level, "auto")
            )
            print(f"{name} σ={level}: {known:.3f} dB, {blind:.3f} dB with σ estimated", flush=True)


def fast_bm3d(noisy, level, factor, step):
    """Both passes of vapoursynth-bm3dcpu, which does best with a sigma above the true one."""
    import vapoursynth

    core, (height, width) = vapoursynth.core, noisy.shape
    core.num_threads = 1
    blank = core.std.BlankClip(width=width, height=height, format=vapoursynth.GRAYS, length=1)

    def fill(n, f):
        frame = f.copy()
        np.asarray(frame[0])[:] = noisy / 255
        return frame

    clip, options = core.std.ModifyFrame(blank, blank, fill), {"sigma": factor * level}
    basic = core.bm3dcpu.BM3D(clip, block_step=step, **options)
    final = core.bm3dcpu.BM3D(clip, basic, block_step=step, **options)
    return 255 * np.asarray(final.get_frame(0)[0])


def speed(data):
    """Set12 at σ = 25."""
    import bm3d

    clean = test_set(data, "grey/Set12")
    noisy, profile = add_noise(clean, 25), bm3d.BM3DProfile()
    profile.num_threads = 1

    def measure(method, repeats=3):
        results, seconds = timed(lambda: list(map(method, noisy)), repeats)
        return psnr(clean, results), seconds

    found = {"bm3d": measure(lambda y: 255 * bm3d.bm3d(y / 255, 25 / 255, profile), 1)}
    for step in (8, 4, 3, 2, 1):
        methods = (partial(fast_bm3d, level=25, factor=f, step=step) for f in (1.2, 1.35, 1.5))
        found[f"bm3dcpu, block_step={step}"] = max(measure(method, 1) for method in methods)
    best = max(found, key=lambda name: (name != "bm3d", found[name]))
    for name, (quality, seconds) in found.items():
        print(f"{name}: {quality:.2f} dB in {seconds:.2f} s")
    for model, level in itertools.product(("natural", "fast"), (25, "auto")):
        quality, seconds = measure(partial(denoise, noise_std=level, model=model))
        peers = ("bm3d", "bm3dcpu, block_step=3", best)
        times = {peer: seconds if quality >= found[peer][0] else np.inf for peer in peers}
        ratios = "; ".join(
            f"{peer} {speed_up(found[peer][1], ours)}" for peer, ours in times.items()
        )
        print(f"{model}, noise_std={level}: {quality:.2f} dB in {seconds:.2f} s; {ratios}")


def colour(data):
    import bm3d

    clean = test_set(data, "colour/Set5")
    noisy = add_noise(clean, 25)
    known, blind = (psnr(clean, [denoise(y, std, -1) for y in noisy]) for std in (25, "auto"))
    peer = psnr(clean, [255 * bm3d.bm3d_rgb(y / 255, 25 / 255) for y in noisy])
    print(f"Set5 σ=25: {known:.2f} dB, {blind:.2f} dB with σ estimated; colour BM3D {peer:.2f} dB")


def noisy_alone(data):
    clean = test_set(data, "grey/Set12")
    noisy = add_noise(clean, 25)
    model, seconds = timed(lambda: GradientFlowDenoiser(random_state=0).fit(noisy))
    print(f"Set12 σ=25: {psnr(clean, model.transform(noisy)):.2f} dB after {seconds:.0f} s")

    signal = read_ecg(data, "mitbih")["signal"][0].astype(float)
    noisy = signal + np.random.default_rng(0).normal(0, 0.15, len(signal))
    peer = np.mean((denoise_wavelet(noisy, wavelet="sym8") - signal) ** 2)
    for unit, name in ((1, "mV"), (1e-3, "V")):
        result = GradientFlowDenoiser(random_state=0).fit_transform([noisy * unit])[0] / unit
        gain = 10 * np.log10(peer / np.mean((result - signal) ** 2))
        print(f"ECG in {name}: {gain:+.2f} dB over wavelets")


def search(data):
    clean = test_set(data, "grey/Set12")
    noisy, grid = add_noise(clean, 25), [0.7, 0.8, 0.9, 1.0, 1.1, 1.2, 1.4]
    model = GradientFlowDenoiser(model="natural")
    found = GridSearchCV(model, {"beta": grid}, cv=2).fit(noisy).best_params_["beta"]
    true = {beta: psnr(clean, [denoise(y, beta=beta) for y in noisy]) for beta in grid}
    print(f"found β={found}, {max(true.values()) - true[found]:.3f} dB below the best in the grid")


def patches(data):
    clean = test_set(data, "grey/Set12")
    noisy = add_noise(clean, 25)
    result, seconds = timed(
        lambda: PatchDenoiser(noise_std=25, random_state=0).fit_transform(noisy)
    )
    print(f"Set12 σ=25: {psnr(clean, result):.2f} dB in {seconds:.0f} s")


if __name__ == "__main__":
    with threadpool_limits(1):
        run_parts(__doc__, shipped, speed, colour, noisy_alone, search, patches)
