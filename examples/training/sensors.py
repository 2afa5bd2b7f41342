"""Simulated cameras and microscopes. Each turns a photo into a noisy image and its clean twin."""

import io

import numpy as np
from PIL import Image
from scenes import crop, log_uniform, spots
from scipy import ndimage, special

from sklearn_csc import estimate_noise

SIZE = 192
TO_LUMA_CHROMA = np.array([[0.299, 0.587, 0.114], [-0.169, -0.331, 0.5], [0.5, -0.419, -0.081]])


def blur(image, width):
    return ndimage.gaussian_filter(image, width, axes=(0, 1))


def white(shape, rng):
    return rng.standard_normal(shape, np.float32)


def warm_pixels(noise, rng):
    """Sometimes, add pixels that stray by a few noise levels: too few to be found one by one."""
    if rng.random() < 0.8:
        return noise
    sizes = rng.exponential(rng.uniform(1, 4) * noise.std(), noise.shape)
    signs = np.where(rng.random(noise.shape) < rng.choice([0, 0.5, 1]), 1, -1)
    strays = signs * sizes * (rng.random(noise.shape) < log_uniform(rng, 0.003, 0.15))
    return noise + strays - strays.mean()


def to_bytes(image):
    return np.rint(255 * np.clip(image, 0, 1)).astype(np.uint8)


def jpeg(image, quality, rng):
    file, pixels = io.BytesIO(), to_bytes(image)
    options = {"quality": int(quality), "subsampling": int(rng.choice([0, 1, 2, 2]))}
    Image.fromarray(pixels.squeeze()).save(file, "JPEG", **options)
    return np.asarray(Image.open(file)).reshape(image.shape) / 255


def scene(photo, rng, sharp_share=0.6, polish=0):
    """A crop of the photo, which is sometimes overexposed or turned into print."""
    zoom = 1 if rng.random() < sharp_share else log_uniform(rng, 1.2, 4)
    image = crop(photo, SIZE, zoom, rng, polish)
    if rng.random() < 0.06:
        image = image + rng.uniform(0.1, 0.6)
    elif rng.random() < 0.05:
        detail = (blur(image, 0.7) - blur(image, rng.uniform(1.5, 5))).mean(axis=-1, keepdims=True)
        ink = special.expit(8 * (detail / (detail.std() + 1e-6) - rng.uniform(0.2, 1)))
        image = rng.uniform(0.8, 1.1) - ink * rng.uniform(0.5, 0.9, image.shape[2])
    return image


def untouched(photo, rng):
    """With a trace of noise: where nothing at all is to be removed, the guide stops learning."""
    zoom = rng.choice([1, 1, rng.uniform(0.6, 1), rng.uniform(1, 1.6), rng.uniform(1, 3)])
    image = crop(photo, SIZE, zoom, rng)
    trace = rng.uniform(0.3, 1.2) / 255 * white(image.shape, rng)
    return to_bytes(image + trace) / 255, np.clip(image, 0, 1)


def gaussian(photo, rng):
    """White noise that may be blurred, uneven, masked, clipped or compressed."""
    clean = scene(photo, rng)
    if rng.random() < 0.08:
        clean = spots(clean, rng)
    noise, level = warm_pixels(white(clean.shape, rng), rng), rng.uniform(2, 55) / 255
    if rng.random() < 0.3:
        noise = blur(noise, rng.uniform(0.35, 1.2))
        noise, level = noise / noise.std(), level / 1.5
    if rng.random() < 0.25:
        field = blur(white((SIZE, SIZE, 1), rng), rng.uniform(15, 40))
        field = (field - field.min()) / np.ptp(field)
        noise = noise * (0.1 + (field if rng.random() < 0.6 else field > rng.uniform(0.2, 0.6)))
    noisy = clean + level * noise
    if rng.random() < 0.3 or clean.max() > 1.05:
        return to_bytes(noisy) / 255, np.clip(clean, 0, 1)
    return noisy, clean


def compressed(photo, rng):
    clean = np.clip(scene(photo, rng), 0, 1)
    noisy = clean + rng.uniform(3, 30) / 255 * white(clean.shape, rng)
    return jpeg(noisy, rng.uniform(55, 96), rng), clean


def enlarged(photo, rng):
    clean = crop(photo, round(SIZE / rng.uniform(1.3, 4)), 1, rng)
    both = np.dstack([clean + rng.uniform(4, 30) / 255 * white(clean.shape, rng), clean])
    zoom, order = SIZE / len(both), rng.choice([1, 3, 3])
    planes = [ndimage.zoom(plane, zoom, order=order) for plane in np.moveaxis(both, -1, 0)]
    noisy, clean = np.split(np.dstack(planes), 2, axis=-1)
    return (to_bytes(noisy) / 255, np.clip(clean, 0, 1)) if rng.random() < 0.5 else (noisy, clean)


def photons(photo, rng):
    """Counts, through a multiplier or a sensor that blurs them. Most scenes glow on black."""
    clean = np.maximum(scene(photo, rng, 0.35), 0)
    if rng.random() < 0.65:
        clean = blur(clean if rng.random() < 0.7 else clean.max() - clean, rng.uniform(0, 1))
        if rng.random() < 0.5:  # fibres and membranes
            clean = np.abs(clean - blur(clean, rng.uniform(2, 8))) + clean * rng.uniform(0, 0.2)
        clean = np.maximum(clean - np.quantile(clean, rng.uniform(0, 0.6)), 0) ** rng.uniform(
            1, 1.7
        )
        clean = clean / (clean.max() + 1e-6)
        if rng.random() < 0.25:
            clean = spots(clean, rng)
        clean = clean + log_uniform(rng, 0.002, 0.2)
    peak = log_uniform(rng, 0.3, 150) / (clean.mean() + 1e-3)
    counts = rng.poisson(clean * peak).astype(float)
    if rng.random() < 0.4:
        shape = rng.uniform(1, 6)
        counts = rng.gamma(counts * shape) / shape
    noise = (
        counts - clean * peak + white(clean.shape, rng) * rng.choice([0, log_uniform(rng, 0.05, 4)])
    )
    if rng.random() < 0.35:
        noise = blur(noise, rng.uniform(0.3, 1.3)) + blur(noise, 3) * rng.uniform(0, 0.5)
        noise += white(clean.shape, rng) * noise.std() * rng.uniform(0, 0.35)
    elif rng.random() < 0.3:  # a slow detector smears along the scan
        noise = ndimage.gaussian_filter1d(noise, rng.uniform(0.3, 0.6), axis=1)
    return clean + warm_pixels(noise, rng) / peak, clean


def _sensor_noise(linear, rng):
    """Shot and read noise of a Bayer mosaic, after white balance, demosaicing and colour mixing."""
    gains = np.array([rng.uniform(1.4, 2.4), 1, rng.uniform(1.3, 2.4)])
    variance = linear * gains + log_uniform(rng, 0.002, 0.05) * gains**2
    sites = np.zeros(linear.shape)
    sites[::2, ::2, 0] = sites[1::2, 1::2, 2] = sites[::2, 1::2, 1] = sites[1::2, ::2, 1] = 1
    mosaic = np.sqrt(variance) * white(linear.shape, rng) * sites
    noise = blur(mosaic, 0.8) / blur(sites, 0.8)
    # Good demosaicing shares each site's own detail among the colours.
    noise += rng.uniform(0.2, 1) * (mosaic - noise * sites).sum(axis=-1, keepdims=True)
    mixing = -rng.uniform(0, 0.45, (3, 3)) * [[0, 1.5, 0.3], [0.6, 0, 0.9], [0.2, 1.3, 0]]
    return noise @ (mixing + np.diag(1 - mixing.sum(axis=1))).T


def camera(photo, rng):
    """A camera's own processing: gamma, noise reduction that spares edges, sharpening, JPEG."""
    clean = scene(photo, rng, 0.08, log_uniform(rng, 8, 50) / 255 * (rng.random() < 0.8))
    if rng.random() < 0.6:
        clean = clean + rng.uniform(0.3, 1.5) * (clean - blur(clean, rng.uniform(0.7, 1.5)))
    if rng.random() < 0.3:
        clean = clean + rng.uniform(0, 0.8) * (clean - np.median(clean))
    clean = np.clip(clean, 0, 1)
    if rng.random() < 0.3:
        clean = clean ** rng.uniform(1, 1.8) * rng.uniform(0.4, 1)
    if rng.random() < 0.15:  # out of focus
        clean = blur(clean, rng.uniform(1, 4))
    colour = np.broadcast_to(clean, (SIZE, SIZE, 3))
    tone = blur(colour, 1)
    slope = (tone + rng.uniform(0.05, 0.3)) ** -1.2 * (1.02 - tone ** rng.uniform(2, 8))
    slope *= np.minimum(tone / rng.uniform(0.01, 0.15) + 0.3, 1)
    luma, chroma = np.split(
        (_sensor_noise(tone**2.2, rng) * slope) @ TO_LUMA_CHROMA.T, [1], axis=-1
    )
    edges = blur(np.abs(tone - blur(tone, 1.5)).mean(axis=-1, keepdims=True), 1)
    spared = np.minimum(rng.uniform(0, 1) ** 2 + edges * rng.uniform(0, 60), 1)
    reduced = blur(luma, rng.uniform(0.6, 1.6))
    luma = blur(reduced + spared * (luma - reduced), rng.uniform(0.2, 0.75))
    luma += rng.choice([0, rng.uniform(0, 1.5)]) * (luma - blur(luma, rng.uniform(0.7, 1.5)))
    chroma = rng.uniform(0.4, 1.2) * blur(
        chroma, rng.choice([rng.uniform(0, 3.2), rng.uniform(1.6, 3.2)])
    )
    noise = (
        np.dstack([luma, chroma]) @ np.linalg.inv(TO_LUMA_CHROMA).T if clean.shape[2] == 3 else luma
    )
    if rng.random() < 0.6:  # tone curves make some brightnesses far noisier than others
        knots = np.exp(rng.normal(0, 0.45, 6))
        noise = noise * np.interp(
            tone.mean(axis=-1, keepdims=True), np.linspace(0, 1, 6) ** 1.5, knots
        )
    noisy = clean + noise * log_uniform(rng, 1.8, 11) / 255 / (noise.std() + 1e-9)
    if rng.random() < 0.75:  # most programs save at 75
        return jpeg(noisy, rng.choice([75, 75, rng.uniform(70, 100)]), rng), clean
    return to_bytes(noisy) / 255, clean


SENSORS = (untouched, gaussian, compressed, enlarged, photons, camera)
SHARES = {
    "grey": (0.14, 0.22, 0.08, 0.06, 0.39, 0.11),
    "colour": (0.18, 0.09, 0.05, 0.04, 0.05, 0.59),
}
RIVALS = 6


def simulate_one(photos, sensor, rng):
    """Half of the untouched scenes are the most like noise of several: grass, gravel or fur."""
    count = RIVALS if sensor is untouched and rng.random() < 0.5 else 1
    pairs = [sensor(photos[pick], rng) for pick in rng.integers(len(photos), size=count)]
    return max(pairs, key=lambda pair: estimate_noise(pair[0], -1)) if count > 1 else pairs[0]


def simulate(photos, shares, count, rng):
    """Lists of noisy and of clean images."""
    pairs = [simulate_one(photos, sensor, rng) for sensor in rng.choice(SENSORS, count, p=shares)]
    return [[image.astype(np.float32) for image in side] for side in zip(*pairs, strict=True)]
