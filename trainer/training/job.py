"""What a worker has settled before TensorFlow is imported."""

from __future__ import annotations

import dataclasses

from trainer.config import Config
from trainer.datasets.image_set import ImageSet
from trainer.models.pretrained import Pretrained
from trainer.monitor import Monitor
from trainer.runtime.peers import Peers
from trainer.runtime.signals import StopRequest


@dataclasses.dataclass(frozen=True)
class Job:
    config: Config
    images: ImageSet
    peers: Peers
    stop: StopRequest
    monitor: Monitor
    launched_at: float
    start_from: Pretrained | None = None
