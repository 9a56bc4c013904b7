"""Models on Hugging Face: their names, and the files of one revision, fetched or from the cache."""

from __future__ import annotations

import logging
import os
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path

from trainer import storage
from trainer.errors import UsageError

log = logging.getLogger(__name__)

TENSORS = "model.safetensors"
PICKLES = (".pt", ".pth", ".bin", ".pkl", ".ckpt", ".tar")
_OTHER_FILES = (".safetensors", ".h5", ".keras", ".onnx", ".tflite", *PICKLES)
_DESCRIPTIONS = ["config.json", "preprocessor_config.json", "README.md"]
_SECONDS_BEFORE_RETRIES = (1, 4, 15)
_SECONDS_TO_ANSWER = 30


def canonical(source: str) -> str:
    """A Hugging Face name as it is, and a path made absolute."""
    name = re.sub(r"^hf[-_]hub:", "", source)
    return name if is_name(name) else storage.absolute(source)


def is_name(source: str) -> bool:
    # A mistyped path must not be sent to Hugging Face.
    owner = source.partition("/")[0]
    like_a_path = source.endswith(_OTHER_FILES) or os.path.exists(
        source if owner == "timm" else owner
    )
    return not like_a_path and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(@[\w./-]+)?", source) is not None


def fetch(name: str, check: Callable[[str, list[str]], object]) -> str:
    """Returns a folder that is named after the commit whose files it holds.

    `check` gets that folder and the names of all the model's files, before the tensors are fetched.
    """
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    repository, _, revision = name.partition("@")
    pauses = list(_SECONDS_BEFORE_RETRIES)
    cached = _cached(repository, revision or None)
    if cached and os.path.basename(cached) == revision:
        return cached
    log.info("Getting %s from %s.", name, "the cache" if cached else "Hugging Face")
    while True:
        try:
            return _download(repository, revision or None, check, quietly=bool(cached))
        except UsageError:
            raise
        except (
            Exception
        ) as error:  # Its errors share no base class, and vary with its HTTP library.
            if cached:
                log.warning(
                    "Hugging Face did not serve %s (%s), so its revision %s in the cache is used.",
                    *(name, _first_line(error), os.path.basename(cached)[:10]),
                )
                return cached
            if _status(error) != 429 or not pauses:
                why = _why(error, repository)
                raise UsageError(f"Cannot get {name} from Hugging Face: {why}") from None
        time.sleep(pauses.pop(0))


def _cached(repository: str, revision: str | None) -> str | None:
    import huggingface_hub

    path = huggingface_hub.try_to_load_from_cache(repository, TENSORS, revision=revision)
    if isinstance(path, str):
        return os.path.dirname(path)
    # The branch may have moved on to a commit whose tensors never arrived.
    own = Path(huggingface_hub.constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}")
    whole = [path for path in own.glob(f"snapshots/*/{TENSORS}") if path.exists()]
    return str(max(whole, key=os.path.getmtime).parent) if whole and not revision else None


def _download(
    repository: str, revision: str | None, check: Callable[[str, list[str]], object], quietly: bool
) -> str:
    import huggingface_hub

    if quietly or not sys.stderr.isatty():
        huggingface_hub.utils.disable_progress_bars()
    # A download would pass over a failure of the hub without a word.
    about = huggingface_hub.model_info(repository, revision=revision, timeout=_SECONDS_TO_ANSWER)
    folder = huggingface_hub.snapshot_download(
        repository, revision=revision, allow_patterns=_DESCRIPTIONS
    )
    check(folder, [file.rfilename for file in about.siblings or ()])
    huggingface_hub.hf_hub_download(repository, TENSORS, revision=os.path.basename(folder))
    return folder


def _status(error: BaseException | None) -> int | None:
    status = getattr(getattr(error, "response", None), "status_code", None)
    return status or (_status(error.__cause__) if error else None)


def _first_line(error: Exception) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")


def _why(error: Exception, repository: str) -> str:
    from huggingface_hub.errors import GatedRepoError

    if _status(error) == 429:
        return "it limits the rate of requests (429). Wait some minutes, or set HF_TOKEN."
    if isinstance(error, GatedRepoError) or isinstance(error.__cause__, GatedRepoError):
        return (
            f"it is gated. Ask for access at https://huggingface.co/{repository}, and set HF_TOKEN."
        )
    return (
        f"{_first_line(error)}. Check the name and the network, set HF_TOKEN for a private model, "
        "or pass the path of a safetensors file."
    )
