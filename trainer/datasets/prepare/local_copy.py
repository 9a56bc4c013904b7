"""`Input.staged_form`: copies prepared shards to this machine, and converts them there."""

from __future__ import annotations

import dataclasses
import fcntl
import hashlib
import os

from trainer import storage
from trainer.config import Input
from trainer.datasets.cache import private_folder
from trainer.datasets.discovery import discover
from trainer.datasets.prepare.convert import Options, prepare
from trainer.datasets.source import Request
from trainer.datasets.staging import stage, staging_root
from trainer.errors import UsageError
from trainer.records.manifest import MANIFEST_NAME, Manifest


@dataclasses.dataclass(frozen=True)
class Form:
    """A form in which `prepare` can store the data."""

    decoded: bool = False
    short_side: int | None = None

    @classmethod
    def from_setting(cls, value: str) -> Form:
        kind, _, side = value.partition("_")
        return cls(kind == "decoded", int(side) if side else None)

    @property
    def setting(self) -> str:
        """Its value for `Input.staged_form`."""
        kind = "decoded" if self.decoded else "jpeg"
        return f"{kind}_{self.short_side}" if self.short_side else kind

    @property
    def flags(self) -> list[str]:
        """The flags that make `prepare` write this form."""
        shrink = ["--short_side", str(self.short_side)] if self.short_side else []
        return ["--decoded"] * self.decoded + shrink

    @property
    def name(self) -> str:
        kind = "decoded" if self.decoded else "JPEGs"
        return f"{kind} at {self.short_side} px" if self.short_side else kind


def jpeg_manifest(root: str) -> Manifest | None:
    """The folder's manifest, if it holds JPEG shards that `prepare` wrote."""
    manifest = Manifest.read_if_present(storage.join(root, MANIFEST_NAME))
    return manifest if manifest and manifest.format == "tfrecord" else None


def in_staged_form(request: Request) -> Request:
    """Returns the request for the local copy. Every machine makes the same bytes of it."""
    options = request.options
    if options.staged_form is None:
        return request
    if options.staged_form == "auto":
        raise UsageError(
            "Input.staged_form = 'auto' is for `train --machine NAME`. Add that, or name a form "
            "such as 'decoded'."
        )
    source = discover(options.data_dir, options)
    if not (manifest := jpeg_manifest(source.root)):
        raise UsageError(
            f"Input.staged_form needs JPEG shards from `prepare`, and {source.root} holds other "
            "data. Prepare it without --decoded, or set Input.staged_form = None."
        )
    source.index(request).require(*request.splits)  # Bad data is refused before it is copied.
    folder = stage(source.root, request) if storage.is_remote(source.root) else source.root
    if (form := Form.from_setting(options.staged_form)) != Form():
        name = hashlib.sha256(manifest.model_dump_json().encode()).hexdigest()[:16]
        converted = os.path.join(staging_root(options), f"{name}-{form.setting}")
        _convert_once(folder, converted, form, request)
        folder = converted
    return dataclasses.replace(request, options=dataclasses.replace(options, data_dir=folder))


def _convert_once(shards: str, destination: str, form: Form, request: Request) -> None:
    storage.check_writable(lock_file := f"{destination}.lock")
    with open(lock_file, "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Workers on one machine share the copy.
        if not os.path.exists(os.path.join(destination, MANIFEST_NAME)):
            private_folder(destination)
            reading = Input(
                skip_damaged=request.options.skip_damaged,
                max_damaged_share=request.options.max_damaged_share,
            )
            options = Options(short_side=form.short_side, input=reading, decoded=form.decoded)
            prepare(shards, destination, options, request.monitor)
