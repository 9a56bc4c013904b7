"""TensorBoard event files, on storage that may not be able to append."""

from __future__ import annotations

import io
import logging
import os
import time
from collections.abc import Callable, Mapping

from PIL import Image
from tensorboard.compat.proto import event_pb2, summary_pb2
from tensorboard.plugins.text import summary_v2 as text_summary

from trainer import storage
from trainer.datasets import tfrecord

log = logging.getLogger(__name__)

_PREFIX = "events.out.tfevents."
_SECONDS_BETWEEN_UPLOADS = 30
_BYTES_PER_UPLOADED_FILE = 1 << 20


class EventLog:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._store = storage.store_for(folder)
        self._uploaded_at = -float("inf")
        self._failing = False
        self._start_file()

    def rewind(self, next_step: int, keep: Callable[[str, int], bool]) -> None:
        """Removes the points, by tag and step, that a lost stretch of the run left behind."""
        for entry in self._store.entries(self._folder):
            if entry.name.startswith(_PREFIX):
                self._rewind_file(storage.join(self._folder, entry.name), keep)
        # This tells a TensorBoard that has already read them.
        start = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
        self._add(step=next_step, session_log=start)

    def scalars(self, step: int, values: Mapping[str, float | None]) -> None:
        summary = summary_pb2.Summary()
        for tag, value in values.items():
            if value is not None:
                summary.value.add(tag=tag, simple_value=float(value))
        self._add(step=step, summary=summary)

    def text(self, step: int, tag: str, markdown: str) -> None:
        self._add(step=step, summary=text_summary.text_pb(tag, markdown))

    def image(self, step: int, tag: str, picture: Image.Image) -> None:
        png = io.BytesIO()
        picture.save(png, "PNG")
        summary = summary_pb2.Summary()
        image = summary.value.add(tag=tag).image
        image.width, image.height = picture.size
        image.encoded_image_string = png.getvalue()
        self._add(step=step, summary=summary)

    def flush(self, now: bool = False) -> None:
        """Lost curves are no reason to end a run, or to hold up its checkpoint."""
        try:
            self._write(now)
            self._failing = False
        except OSError as error:
            if not self._failing:
                log.warning(
                    "Cannot write TensorBoard logs to %s: %s.", self._folder, error.strerror
                )
            self._failing = True
            self._start_file()

    def _write(self, now: bool) -> None:
        if not storage.is_remote(self._folder):
            os.makedirs(self._folder, exist_ok=True)
            with open(self._path, "ab") as file:
                file.write(self._content)
            self._content.clear()
        elif now or time.monotonic() - self._uploaded_at > _SECONDS_BETWEEN_UPLOADS:
            self._store.write(self._path, bytes(self._content))
            self._uploaded_at = time.monotonic()
            if len(self._content) > _BYTES_PER_UPLOADED_FILE:
                self._start_file()

    def _start_file(self) -> None:
        self._path = storage.join(self._folder, f"{_PREFIX}{time.time():.6f}")
        self._content = bytearray()
        self._add(file_version="brain.Event:2")

    def _add(self, **fields: object) -> None:
        event = event_pb2.Event(wall_time=time.time(), **fields)
        self._content += tfrecord.frame(event.SerializeToString())

    def _rewind_file(self, path: str, keep: Callable[[str, int], bool]) -> None:
        content = storage.read_bytes(path)
        kept = bytearray()
        try:
            for record in filter(None, tfrecord.read_records(io.BytesIO(content))):
                event = event_pb2.Event.FromString(record)
                if all(keep(value.tag, event.step) for value in event.summary.value):
                    kept += tfrecord.frame(record)
        except tfrecord.BadRecord:
            pass  # A killed process leaves half a record at the end.
        if kept != content:
            self._store.write(path, bytes(kept))
