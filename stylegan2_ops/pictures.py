"""Picture files, read as a viewer shows them, and written again."""

import io
import os
import re
import threading
import warnings
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import numpy as np
import torch
from PIL import Image, ImageCms, ImageDraw, ImageOps, UnidentifiedImageError
from torch import Tensor

from .files import UserError, reading, replacing

MAX_IMAGES, MAX_PIXELS = 100_000, 300_000_000
OPENED = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "JPEG2000", "PPM", "PSD", "QOI", "TGA")
PICTURE = re.compile(r"\.(jpe?g?|jfif|mpo|a?png|webp|bmp|gif|tiff?|avif|jp2|j2k|p[bgnp]m|psd|qoi|tga)$", re.I)
UNREADABLE = re.compile(r"\.(hei[cf]|hif|jxl|exr|svg|dng|cr[23w]|nef|arw|raf|orf|rw2|pef|srw)$", re.I)
SIGNATURE = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8|II\*\0|MM\0\*|RIFF....WEBP|....ftyp(hei|mif1|avif)", re.S)
ARCHIVE = re.compile(r"\.(zip|tar|t?gz|7z|rar)$", re.I)
_pillows_limit = threading.Lock()


def is_picture(path: Path) -> bool:
    """By its name or, failing that, its content. A picture that cannot be read counts, so that it gets reported."""
    if PICTURE.search(path.name) or UNREADABLE.search(path.name):
        return True
    if not path.is_file():
        return False
    with reading(path), path.open("rb") as file:
        return bool(SIGNATURE.match(file.read(16)))


def find_images(target: str | Path) -> list[Path]:
    """A picture, or all those under a folder but for what earlier runs wrote there."""

    def fail(error: OSError) -> NoReturn:
        raise UserError(f"{error.filename}: {error.strerror}")

    if not str(target).strip():
        raise UserError("the path of the pictures is empty; for the current folder, give a dot")
    target = Path(target).expanduser()
    if target.is_file():
        if ARCHIVE.search(target.name):
            raise UserError(f"{target} is an archive; unpack it, and give the folder")
        return [target]
    paths, seen = [], set()
    for folder, children, names in os.walk(target, onerror=fail, followlinks=True):
        is_run = "samples.png" in names and not {"state.pt", "generator.pt", "log.csv"}.isdisjoint(names)
        if (real := os.path.realpath(folder)) in seen or (is_run and Path(folder) != target):
            children.clear()
            continue
        seen.add(real)
        children[:] = sorted(child for child in children if not child.startswith("."))
        names = [name for name in sorted(names) if name[0] != "." and not (is_run and name == "samples.png")]
        paths += [Path(folder, name) for name in names if is_picture(Path(folder, name))]
        if len(paths) > MAX_IMAGES:
            raise UserError(f"{target}: more than {MAX_IMAGES:,} pictures")
    if not paths:
        raise UserError(f"{target}: no pictures found; if they are in an archive, unpack it")
    return paths


def in_8_bits(image: Image.Image) -> Image.Image:
    """From deep grey, which Pillow hands over as it is stored."""
    tags, levels = getattr(image, "tag_v2", {}), np.asarray(image, dtype=np.float32)
    (bits, *_), (kind, *_) = tags.get(258, [16]), tags.get(339, [1])  # a TIFF's BitsPerSample and SampleFormat
    if image.mode == "F" or bits > 16 or kind != 1 or not 0 <= levels.min() <= levels.max() < 2**bits:
        raise UserError("32-bit or signed pixels have no set brightness; save it with 8 or 16 bits")
    transparent, levels = levels == image.info.get("transparency"), levels / ((2**bits - 1) / 255)
    levels = 255 - levels if tags.get(262) == 0 else levels  # a TIFF in which zero is white
    return Image.fromarray(np.where(transparent, 255, levels).round().astype(np.uint8))


def in_srgb(image: Image.Image, mode: str, profile: bytes) -> Image.Image:
    with suppress(OSError, ImageCms.PyCMSError):  # viewers ignore a profile that is broken or cannot apply
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
        chart = Image.fromarray(np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8)).convert(mode)
        if np.abs(np.asarray(transform.apply(chart), int) - chart.convert("RGB")).max() > 2:  # or it is sRGB already
            return transform.apply(image.convert(mode))
    return image


def as_viewed(image: Image.Image) -> Image.Image:
    """Upright, in 8-bit sRGB, on white."""
    ImageOps.exif_transpose(image, in_place=True)
    profile = image.info.get("icc_profile")
    mode = "CMYK" if image.mode == "CMYK" else "L" if Image.getmodebase(image.mode) == "L" else "RGB"
    if image.mode.startswith(("I", "F")):
        image = in_8_bits(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if profile:
        image = in_srgb(image, mode, profile)
    return image if image.mode == "RGB" else image.convert("RGB")


def open_picture(path: Path, draft: bool = False) -> Image.Image:
    """With `draft`, a JPEG of 4,096 px or more a side is decoded smaller, though never below 2,048, which is faster."""
    with reading(path), path.open("rb") as file:
        with _pillows_limit:  # Pillow's own would refuse a 200-megapixel phone's photos
            before, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
            try:
                image = None if UNREADABLE.search(path.name) else Image.open(file, formats=OPENED)
            except UnidentifiedImageError:
                image = None
            finally:
                Image.MAX_IMAGE_PIXELS = before
        if image is None:  # also for camera raw, which would open as its thumbnail
            raise UserError("Pillow cannot open this kind of file; save it as JPEG or PNG")
        if image.width * image.height > MAX_PIXELS:
            raise UserError(f"{image.width} x {image.height} is more than {MAX_PIXELS:,} pixels")
        if draft:
            image.draft(None, (2048, 2048))
        return as_viewed(image)


def square(picture: Image.Image, size: int, place: tuple[float, float, float] | None = None) -> Tensor:
    """The square with this centre and side, moved inside the picture, or the central one: (3, size, size), uint8."""
    if place is None:
        return from_picture(ImageOps.fit(picture, (size, size), Image.Resampling.LANCZOS))
    side = min(place[2], *picture.size)
    left, top = (min(max(at - side / 2, 0), end - side) for at, end in zip(place[:2], picture.size, strict=True))
    box = left, top, min(left + side, picture.width), min(top + side, picture.height)
    return from_picture(picture.resize((size, size), Image.Resampling.LANCZOS, box))


def read_images(paths: list[Path], size: int, draft: bool = False) -> Tensor:
    """The pictures' central squares: (N, 3, size, size), uint8."""
    images = torch.empty(len(paths), 3, size, size, dtype=torch.uint8)
    with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(min(torch.get_num_threads(), 4)) as pool:
        for i, image in enumerate(pool.map(lambda path: square(open_picture(path, draft), size), paths)):
            images[i] = image
    return images


def to_float(images: Tensor) -> Tensor:
    return images / 127.5 - 1


def to_bytes(images: Tensor) -> Tensor:
    return ((images + 1) * 127.5).round().clamp(0, 255).byte()


def from_picture(picture: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(picture)).permute(2, 0, 1)


def to_picture(image: Tensor) -> Image.Image:
    return Image.fromarray(to_bytes(image).permute(1, 2, 0).cpu().numpy())


def sheet(rows: Iterable[tuple[str, Tensor]], size: int) -> Image.Image:
    """Each batch of images on a line of its own, at one size, under its label."""
    rows, margin = list(rows), 24
    page = Image.new("RGB", (size * max(len(images) for _, images in rows), (margin + size) * len(rows)), "white")
    for row, (label, images) in enumerate(rows):
        top = row * (margin + size) + margin
        ImageDraw.Draw(page).text((4, top - 6), label, "black", anchor="ls", font_size=16)
        for column, image in enumerate(images):
            page.paste(to_picture(image).resize((size, size), Image.Resampling.LANCZOS), (column * size, top))
    return page


def write_images(batches: Iterable[Tensor], paths: list[Path]) -> None:
    def write(picture: Image.Image, path: Path) -> None:
        with replacing(path) as file:
            picture.save(file, "PNG", compress_level=1)

    with ThreadPoolExecutor() as pool:
        remaining = iter(paths)
        for batch in batches:
            list(pool.map(write, map(to_picture, batch.cpu()), remaining))
    print(f"Wrote {len(paths)} image{'s' * (len(paths) > 1)} to {paths[0].parent}")


def write_animation(batches: Iterable[Tensor], path: Path) -> None:
    frames = (to_picture(image) for batch in batches for image in batch)
    with replacing(path) as file:
        next(frames).save(file, "GIF", save_all=True, append_images=frames, duration=50, loop=0)
    print(f"Wrote {path}")
