"""Parquet files, as Hugging Face's `datasets` writes them. Columns are found by their types."""

from __future__ import annotations

import collections
import dataclasses
import json
import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from trainer import storage
from trainer.config import Input
from trainer.datasets.image_set import ImageSet
from trainer.datasets.labels import class_lists
from trainer.datasets.labels.classes import name_labels, with_wordnet_ids
from trainer.datasets.labels.label_sets import LabelSet
from trainer.datasets.labels.multi_label import check_no_flags
from trainer.datasets.samples import Fault, Sample
from trainer.datasets.source import Request, ShardedSource, check_complete
from trainer.datasets.split import ShardedSplit
from trainer.datasets.workers import in_threads
from trainer.errors import LayoutError, UsageError, abridge, printable


class _Columns(NamedTuple):
    image: str
    label: str
    listed_names: tuple[str, ...] | None = None
    """What the numbers mean, if the column holds lists of labels."""

    def stored_label(self, value: Any) -> Any:
        if self.listed_names is None or not isinstance(value, list):
            return value
        names = dict(enumerate(self.listed_names))
        return LabelSet.of(names.get(label, str(label)) for label in value)


class _Labels(NamedTuple):
    columns: _Columns
    values: list[Any]
    names: list[str] | None


@contextmanager
def _open_parquet(path: str) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    try:
        with storage.store_for(path).open(path) as file:
            yield pyarrow.parquet.ParquetFile(file)
    except (pyarrow.ArrowException, OSError, json.JSONDecodeError) as error:
        raise UsageError(f"{path} cannot be read ({error}). Download it again.") from None


def _read_rows(path: str, columns: _Columns) -> Iterator[tuple[bytes, str | None, Any]]:
    """Yields each image's bytes, file name and stored label."""
    image_key, label_key, _ = columns
    with _open_parquet(path) as table:
        for batch in table.iter_batches(64, columns=[image_key, label_key], use_threads=False):
            for row in batch.to_pylist():
                image = row[image_key]
                if not isinstance(image, dict):
                    image = {"path" if isinstance(image, str) else "bytes": image}
                yield (
                    image.get("bytes") or b"",
                    image.get("path"),
                    columns.stored_label(row[label_key]),
                )


def _read_labels(path: str, options: Input) -> _Labels:
    with _open_parquet(path) as table:
        schema = table.schema_arrow
        described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        features = described.get("info", {}).get("features") or {}

        def with_type(kind: str) -> list[str]:
            return [
                k for k, v in features.items() if isinstance(v, dict) and v.get("_type") == kind
            ]

        def column(stated: Any, what: str, *candidates: list[str]) -> str:
            found: Sequence[str | int] = [stated] if stated else next(filter(None, candidates), [])
            if stated and isinstance(stated, int) and stated <= len(schema):
                found = [schema.names[stated - 1]]
            if len(found) != 1 or found[0] not in schema.names:
                raise LayoutError(
                    f"Cannot tell which column of {path} holds the {what}: it has "
                    f"{abridge(schema.names, 20)}."
                )
            return str(found[0])

        def with_title(*titles: str) -> list[str]:
            return [name for name in schema.names if name.lower() in titles]

        with_bytes = [field.name for field in schema if "binary" in str(field.type)]
        image = column(
            options.image_column, "images", with_title("image"), with_type("Image"), with_bytes
        )
        others = [name for name in schema.names if name != image]
        by_title = (
            with_title("label"),
            with_type("ClassLabel"),
            with_title("labels", "class", "target"),
        )
        label = column(options.label_column, "labels", *by_title, others)
        values = table.read(columns=[label])[label].to_pylist()
    feature = features.get(label)
    if options.multi_label and any(isinstance(value, list) for value in values):
        check_no_flags(path, [value for value in values if isinstance(value, list)])
        inner = feature[0] if isinstance(feature, list) else (feature or {}).get("feature", {})
        listed = class_lists.stated_names(options) or inner.get("names") or ()
        columns = _Columns(image, label, tuple(listed))
        return _Labels(columns, [columns.stored_label(value) for value in values], None)
    return _Labels(
        _Columns(image, label), values, feature.get("names") if isinstance(feature, dict) else None
    )


class ParquetFiles(ShardedSource):
    SHARD = re.compile(r".*\.parquet(-\d+-of-\d+)?")
    form = "Hugging Face parquet"
    packed = "its images are packed in parquet files"

    def index(self, request: Request) -> ImageSet:
        options, read, notes = request.options, {}, []
        for split, (folder, files) in self.shards.items():
            check_complete(folder, files)
            read[split] = in_threads(
                request.monitor,
                "Listing",
                lambda path: _read_labels(path, options),
                self.paths(split),
            )
        counted = {
            s: collections.Counter(_hashable(v) for one in own for v in one.values)
            for s, own in read.items()
        }
        if self.test_split and len(counted["validation"]) < 2:
            del counted["validation"], read["validation"]
            notes.append(f"{self.test_split} has no labels, so it cannot serve for validation.")
        stored = {label for counter in counted.values() for label in counter}
        names, source = self._class_names(read, stored, options)
        words = tuple(names.values()) if any(isinstance(label, str) for label in stored) else ()
        number_by_word = {word: number for number, word in enumerate(words)}
        per_label = {
            s: {number_by_word.get(k, k): n for k, n in own.items()} for s, own in counted.items()
        }
        labels = {label for counter in per_label.values() for label in counter}
        naming = name_labels(
            self.root, labels, options, 0, names if words else with_wordnet_ids(names)
        )
        images = ImageSet.named(self.form, self.root, naming)
        if options.multi_label:
            images.read_as_label_sets()
        images.labels_from = source
        images.notes += notes
        for split, own in read.items():
            counts = [len(one.values) for one in own]
            images.splits[split] = ParquetSplit(
                *self.shards[split], counts, naming.label_map, own[0].columns, words
            )
        images.check_classes({split: naming.per_class(n) for split, n in per_label.items()})
        return images

    def _class_names(
        self, read: dict[str, list[_Labels]], stored: set[Any], options: Input
    ) -> tuple[dict[int, str], str]:
        """Returns the name of each stored label, and where the names come from."""
        names, column = None, ""
        for split, own in read.items():
            for path, one in zip(self.paths(split), own, strict=True):
                if names and one.names and one.names != names:
                    raise UsageError(
                        f"{path} numbers its classes differently from the files before it. "
                        "Save all the splits with one list of class names."
                    )
                names, column = names or one.names, f"the column {one.columns.label}"
        if stored and all(isinstance(label, str) and label for label in stored):
            return dict(enumerate(sorted(stored))), column
        if not all(isinstance(label, int) for label in stored):
            raise LayoutError(
                f"In {self.root}, {column} does not give each row one number or name."
                + " For lists of labels, set Input.multi_label = True." * (not options.multi_label)
            )
        own_names = dict(enumerate(names or ()))
        if names and (beyond := [label for label in stored if label >= len(names)]):
            raise UsageError(
                f"{self.root} has the label {beyond[0]}, but names only {len(names):,} classes. "
                "Correct the labels or the class names, and save the files again."
            )
        if (names and not options.class_list) or min(stored, default=-1) < 0:
            return own_names, column
        if not (listed := class_lists.find(self.label_places, options)):
            return {}, column
        stated = listed.for_labels(stored, options.label_base or 0)
        class_lists.check_agree(column, own_names, listed.path, stated)
        return stated, f"{column}, numbered by {listed.path}"


def _hashable(value: Any) -> Any:
    return repr(value).encode() if isinstance(value, list | dict) else value


@dataclasses.dataclass(frozen=True, eq=False)
class ParquetSplit(ShardedSplit):
    folder: str
    names: list[str]
    counts: list[int]
    label_map: list[int]
    columns: _Columns
    words: tuple[str, ...]
    """The stored labels in the order of `label_map`, if they are not numbers."""

    def samples(self) -> Iterator[Sample | Fault]:
        [path], number_by_word = self.paths, {word: n for n, word in enumerate(self.words)}
        try:
            for number, (content, name, label) in enumerate(
                _read_rows(path, self.columns), start=1
            ):
                place = f"{name + ' ' if name else ''}in row {number:,} of {path}"
                file_name = posixpath.basename(name or f"{path}_{number}")
                content = content or (self._read_image_file(path, name) if name else b"")
                yield Sample(
                    place, file_name, content, self.label_map[number_by_word.get(label, label)]
                )
        except UsageError as error:
            yield Fault(error)

    def _read_image_file(self, path: str, name: str) -> bytes:
        """Reads the image of a row that holds only its path. A URL is never fetched."""
        for folder in (
            (self.folder, posixpath.dirname(self.folder)) if not storage.is_remote(name) else ()
        ):
            if storage.store_for(file := storage.join(folder, name)).exists(file):
                return storage.read_bytes(file)
        raise UsageError(
            f"The images of {path} are not embedded in it, and there is no file {printable(name)} "
            "beside it. Copy them there."
        )
