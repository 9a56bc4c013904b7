"""The ILSVRC 2012 development kit, packed or not. Its ids are not the usual labels."""

from __future__ import annotations

import io
import posixpath
import tarfile
import zlib
from collections.abc import Sequence

from trainer import storage
from trainer.datasets import listing
from trainer.errors import UsageError
from trainer.storage.text import decode_text

_TRUTH = "ilsvrc2012_validation_ground_truth.txt"
_META = "meta.mat"


def find(places: Sequence[str]) -> str | None:
    """The archive, or the folder that holds the ground truth."""
    for place in places:
        entries = listing.visible(place)
        if unpacked := listing.child(entries, "ilsvrc2012_devkit_t12"):
            return storage.join(place, unpacked, "data")
        if packed := listing.child(
            entries, "ilsvrc2012_devkit_t12.tar.gz", "ilsvrc2012_devkit_t12.tar"
        ):
            return storage.join(place, packed)
        if listing.child(entries, _TRUTH):
            return place
    return None


def validation_ids(path: str) -> list[str]:
    """The WordNet id of each validation image, in name order."""
    from scipy.io import loadmat, matlab

    try:
        files = _files(path)
        if missing := [name for name in (_TRUTH, _META) if name not in files]:
            raise UsageError(
                f"{path} lacks {missing[0]}, and the devkit's ids mean nothing without both files. "
                "Add the whole devkit, or remove it to use the standard labels."
            )
        synsets = loadmat(io.BytesIO(files[_META]), squeeze_me=True)["synsets"].reshape(-1)
        wnid_of = {int(synset[0]): str(synset[1]) for synset in synsets}
        lines = (line.strip(' \t;,"') for line in decode_text(files[_TRUTH]).split("\n"))
        return [wnid_of[int(line)] for line in lines if line.isdigit()]
    except (
        tarfile.TarError,
        zlib.error,
        matlab.MatReadError,
        EOFError,
        LookupError,
        ValueError,
    ) as error:
        raise UsageError(
            f"The devkit {path} is damaged ({type(error).__name__}: {error}). Download it again, "
            "or remove it to use the standard labels."
        ) from None


def _files(path: str) -> dict[str, bytes]:
    store, wanted = storage.store_for(path), (_TRUTH, _META)
    if ".tar" not in posixpath.basename(path).lower() or store.is_dir(path):
        names = (entry.name for entry in listing.visible(path) if entry.name.lower() in wanted)
        return {name.lower(): storage.read_bytes(storage.join(path, name)) for name in names}
    with store.open(path) as file, tarfile.open(fileobj=file) as archive:
        return {
            name: content.read()
            for member in archive
            if (name := posixpath.basename(member.name).lower()) in wanted
            and (content := archive.extractfile(member))
        }
