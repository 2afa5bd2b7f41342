"""Denoising: mean PSNR with unclipped Gaussian noise on 0 to 255 and the output clipped."""

import numpy as np
from common import read_ecg, read_photos, run_parts, timed
from skimage import data as photos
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


def speed(_):
    import bm3d

    noisy = add_noise([photos.camera()], 25)[0]
    profile = bm3d.BM3DProfile()
    profile.num_threads = 1
    known, blind = (timed(lambda std=std: denoise(noisy, std), 5)[1] for std in (25, "auto"))
    peer = timed(lambda: bm3d.bm3d(noisy / 255, 25 / 255, profile), 2)[1]
    print(
        f"512²: bm3d {peer:.2f} s, ours {known:.3f} s ({peer / known:.0f}×), "
        f"{blind:.3f} s with σ estimated ({peer / blind:.0f}×)"
    )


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
