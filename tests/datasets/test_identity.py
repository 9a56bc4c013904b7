"""A picture is known by its pixels, and the cache of converted pictures is private and bounded."""

import io
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.datasets.test_layouts import build
from tests.datasets.test_separation import HOLDOUT, contents, opened
from tests.support import data, kinds, photos
from trainer.datasets import cache, likeness, separation
from trainer.records.pictures import ROW


def test_the_same_pixels_in_any_file_have_one_digest():
    image = photos.photo(0)
    files = [photos.png(0, compress_level=level) for level in (0, 9)]
    files += [data.encode(image, kind) for kind in ("BMP", "TIFF")]
    files += [data.encode(image, "WEBP", lossless=True), data.encode(image.convert("RGBA"), "PNG")]
    [digest] = {likeness.identify(content).pixels for content in files}
    image.putpixel((40, 3), (1, 2, 3))
    assert likeness.identify(data.encode(image, "PNG")).pixels != digest


@given(st.integers(0, 10**6), st.floats(0.5, 1), st.integers(60, 95))
def test_a_copy_is_like_its_original_and_no_other_picture(seed, share, quality):
    files = [photos.jpeg(seed + n) for n in range(8)]
    files.append(photos.smaller(files[3], share, quality))
    pairs = likeness.alike_pairs(np.array([likeness.identify(one).likeness for one in files]))
    assert {frozenset(pair) for pair in pairs.tolist() if len(set(pair)) > 1} == {frozenset([3, 8])}


def test_copies_are_found_among_many_without_comparing_every_pair():
    random = np.random.default_rng(0)
    bits = random.random((20_000, 256)) < 0.5
    bits[10_000:] = bits[:10_000] ^ (random.random((10_000, 256)) < 0.04)
    pairs = likeness.alike_pairs(np.packbits(bits, 1).view("<u8"))
    apart = np.abs(np.diff(pairs)).ravel()
    assert set(apart.tolist()) == {0, 10_000}
    assert len(set(pairs[apart > 0].min(1).tolist())) > 9_990


@pytest.mark.parametrize(("pictures", "copies"), [(12, 14), (12, 30), (300, 50)])
def test_many_copies_of_a_picture_are_all_tied_together(pictures, copies):
    random, original = np.random.default_rng(0), np.arange(pictures).repeat(copies)
    bits = (random.random((pictures, 256)) < 0.5)[original]
    bits ^= random.random(bits.shape) < 0.015
    rows = np.zeros(len(bits), ROW)
    rows["likeness"], rows["pixels"] = np.packbits(bits, 1).view("<u8"), np.arange(len(bits)) + 1
    units = separation.find_units(rows, original % 2).with_alike
    assert len(set(units)) == len(set(zip(units, original, strict=True))) == pictures


def test_smaller_copies_stay_on_one_side_of_a_holdout(tmp_path):
    originals = {photos.jpeg(n): n for n in range(32)}
    number = originals | {photos.smaller(content): n for content, n in originals.items()}
    files = {f"{'ab'[n % 2]}/{len(content)} {n}.jpg": content for content, n in number.items()}
    images = opened(build(tmp_path, files), HOLDOUT)
    trained, held = ({number[one] for one in contents(images, s)} for s in ("train", "validation"))
    assert (len(trained), len(held), trained & held) == (24, 8, set())


@pytest.mark.parametrize("count", [8, 80])
def test_pictures_that_all_look_alike_are_kept_and_get_their_share(tmp_path, count):
    files = {f"{'ab'[n % 2]}/{n}.png": photos.cell(n) for n in range(count)}
    images = opened(build(tmp_path / "whole", files), HOLDOUT)
    assert images.per_class == {"train": [count * 3 // 8] * 2, "validation": [count // 8] * 2}
    given = {f"{'train' if n % 4 < 2 else 'val'}/{k}": files[k] for n, k in enumerate(files)}
    images = opened(build(tmp_path / "given", given))
    assert images.per_class == {"train": [count // 4] * 2, "validation": [count // 4] * 2}


def test_a_smaller_copy_of_a_training_picture_is_not_scored(tmp_path):
    files = {
        f"{'train' if n < 16 else 'val'}/{'ab'[n % 2]}/{n}.jpg": photos.jpeg(n) for n in range(22)
    }
    images = opened(build(tmp_path, files | {"val/a/twin.jpg": photos.smaller(photos.jpeg(4))}))
    assert images.per_class == {"train": [8, 8], "validation": [3, 3]}
    assert "look like copies of training pictures: a/twin.jpg" in " ".join(images.notes)


def converted():
    return {path: path.stat() for path in Path(cache.cache_folder(), "converted").glob("[!.]*")}


def turned_photos(root, first=0):
    for n in range(first, first + 8):
        content = kinds.turned(np.asarray(photos.photo(n)), 6, "JPEG")
        data.write(root / f"{'ab'[n % 2]}/{n}.jpg", content).chmod(0o600)
    return root


def test_converted_copies_are_private_and_outlast_a_move(tmp_path):
    opened(turned_photos(tmp_path / "here"), HOLDOUT)
    before = converted()
    assert len(before) == 8 and not any(stat.st_mode & 0o077 for stat in before.values())
    assert not next(iter(before)).parent.stat().st_mode & 0o077
    for path in shutil.move(tmp_path / "here", tmp_path / "there").glob("*/*"):
        path.chmod(0o400)
    opened(tmp_path / "there", HOLDOUT)
    assert {p: s.st_ino for p, s in converted().items()} == {p: s.st_ino for p, s in before.items()}


def test_the_copies_that_no_data_in_hand_needs_are_kept_within_a_bound(tmp_path, monkeypatch):
    opened(turned_photos(tmp_path / "old"), HOLDOUT)
    old = converted()
    monkeypatch.setattr(cache, "_BYTES_OF_COPIES", sum(s.st_size for s in old.values()) // 3)
    images = opened(turned_photos(tmp_path / "new", 8), HOLDOUT)
    assert (len(converted().keys() & old.keys()), len(converted().keys() - old.keys())) == (2, 8)
    assert all(Image.open(io.BytesIO(one)).format == "PNG" for one in contents(images, "train"))


def test_a_file_is_decoded_once_unless_it_changes(tmp_path, monkeypatch):
    root = build(tmp_path, {f"{'ab'[n % 2]}/{n}.jpg": photos.jpeg(n) for n in range(8)})
    before = opened(root, HOLDOUT).fingerprint()
    decoded, identify = [], likeness.identify
    monkeypatch.setattr(likeness, "identify", lambda one: decoded.append(one) or identify(one))
    assert (opened(root, HOLDOUT).fingerprint(), decoded) == (before, [])
    stat = (root / "b/5.jpg").stat()
    os.utime(data.write(root / "b/5.jpg", photos.jpeg(9)), ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert opened(root, HOLDOUT).fingerprint() != before and decoded == [photos.jpeg(9)]
