"""Clean training scenes: photos as they are, enlarged, darkened, or strewn with spots."""

import numpy as np
from scipy import ndimage
from skimage.io import imread
from skimage.transform import resize

from sklearn_csc import denoise


def read_photos(data, grey):
    """The training photos as (H, W, C) floats from 0 to 1."""
    photos = [imread(path) for path in sorted((data / "colour/CBSD432").iterdir())]
    if grey:
        photos = [photo @ [[0.299], [0.587], [0.114]] for photo in photos]
        photos += [imread(path)[..., None] for path in sorted((data / "grey/Train400").iterdir())]
    return [(photo / 255).astype(np.float32) for photo in photos]


def log_uniform(rng, low, high):
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def crop(photo, size, zoom, rng, polish=0):
    """A square of the photo, enlarged. Real photos are smooth at their full size.

    ``polish`` removes texture up to that level. The photos are of nature, and have grain of their
    own, where most surfaces indoors have none.
    """
    side = min(round(size / zoom), *photo.shape[:2])
    top, left = (rng.integers(length - side + 1) for length in photo.shape[:2])
    part = np.rot90(photo[top : top + side, left : left + side], rng.integers(4))
    if polish:
        part = denoise(part, polish, channel_axis=-1)
    if side == size:
        return part
    planes = [resize(plane, (size, size), order=3) for plane in np.moveaxis(part, -1, 0)]
    return np.stack(planes, axis=-1)


def spots(scene, rng):
    """Stars or beads of one width and many sizes, on a faint copy of the scene."""
    count = round(scene[..., 0].size * log_uniform(rng, 3e-4, 6e-3))
    points, width = np.zeros_like(scene), rng.uniform(0.8, 2.5)
    places = tuple(rng.integers(length, size=count) for length in scene.shape[:2])
    tints = rng.uniform(0.6, 1, (count, scene.shape[2]))
    points[places] = tints * np.exp(rng.uniform(np.log(0.08), 0, (count, 1)))
    glow = 2 * np.pi * width**2 * ndimage.gaussian_filter(points, width, axes=(0, 1))
    return glow + scene * log_uniform(rng, 0.01, 0.4)
