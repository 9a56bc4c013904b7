"""Opens a job's data, with the checks that depend on the machine as well as on the data."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from trainer.config import Input, Runtime
from trainer.datasets.discovery import check_readable_in_place, discover
from trainer.datasets.image_set import ImageSet
from trainer.datasets.source import Source
from trainer.errors import TrainerError, UsageError
from trainer.runtime import process
from trainer.runtime.peers import Peers
from trainer.runtime.signals import bus_errors_handled


def find_data(options: Input, runtime: Runtime) -> Source:
    source = discover(options.data_dir)
    check_readable_in_place(source.root, source.packed)
    pod = process.tpu_name(runtime.tpu) if runtime.device == "auto" else None
    if pod and source.memory_mapped:
        raise UsageError(
            f"The hosts of the TPU {pod} cannot read {source.root}: decoded data is mapped into "
            "the memory of this process. For a pod, run `prepare` without --decoded, into gs://. "
            "On a single TPU VM, unset TPU_NAME and Runtime.tpu."
        )
    if pod and not source.root.startswith("gs://"):
        raise UsageError(
            f"The hosts of the TPU {pod} cannot read {source.root}. Copy the data to gs://, or on "
            "a single TPU VM unset TPU_NAME and Runtime.tpu."
        )
    return source


def read_faults_named(
    images: ImageSet, peers: Peers, abort: Callable[[TrainerError], None]
) -> contextlib.AbstractContextManager[None]:
    """Ends the process with a message where a mapped file would end it with a bus error."""

    def end_process() -> None:
        error = TrainerError(
            f"The disk failed to read a file in {images.root}. Check it, and resume."
        )
        try:
            with contextlib.suppress(OSError):
                images.check_unchanged()
        except UsageError as change:
            error = change
        peers.announce(error)
        peers.last_words(error)
        abort(error)

    return bus_errors_handled(end_process) if images.mapped_bytes else contextlib.nullcontext()
