"""The files of a run folder. docs/formats.md describes the format."""

from __future__ import annotations

import dataclasses
import math
import posixpath
from collections.abc import Sequence
from typing import Any, Literal

from trainer import storage
from trainer.monitor import format_score
from trainer.records.document import Document, Record

MULTI_LABEL_MEASURES = {"mean_average_precision": "mAP", "mean_f1": "mean F1"}
MEASURES = {"top_1": "top-1", "mean_class_top_1": "mean per class"} | MULTI_LABEL_MEASURES
"""What the best checkpoint can go by, and how a message names it."""


class DataDescription(Record):
    form: str
    classes: list[str]
    train_images: int
    validation_images: int
    fingerprint: str
    notes: list[str] = []
    labels_from: str | None = None
    validation_fingerprint: str | None = None
    caveats: list[str] = []
    """What a reader of its scores must know, without the name of any file."""
    reading_version: int = 1
    """The version of the rules by which the data was read and its fingerprint taken."""
    test_images: int = 0


class Launch(Record):
    """One start of the program on the run."""

    started_at: str
    step: int
    plan: dict[str, Any]
    hardware: dict[str, Any]
    versions: dict[str, str]


class Credit(Record):
    """Weights that a model was made from."""

    name: str
    """A Hugging Face name, or the end of a path: the user's folders and buckets stay private."""
    role: Literal["weights", "teacher"] = "weights"
    revision: str | None = None
    licences: list[str] = []

    @classmethod
    def of(cls, source: str, **facts: Any) -> Credit:
        is_path = source.startswith("/") or storage.is_remote(source)
        return cls(name=posixpath.basename(source) if is_path else source.split("@")[0], **facts)

    @property
    def terms(self) -> str:
        return " and ".join(self.licences) or "no licence is known"


class RunDescription(Document):
    settings: dict[str, Any]
    data: DataDescription
    launches: list[Launch] = []
    run_id: str | None = None
    classes_version: int = 0
    validation_version: int = 0
    """Each rises when `--allow_changes` changes that, which outdates checkpoints or scores."""
    teacher_sha256: str | None = None
    sources: dict[str, str] | None = None
    """Who gave each setting that was not left to its default: "user", or a shipped gin file."""
    ignored: dict[str, Any] = {}
    """Bindings that had no effect under the release that began the run, and so never have one."""
    credits: list[Credit] | None = None

    def pinned(self, source: str) -> str:
        """A Hugging Face name at the revision that this run has used, or any other as it is."""
        name = Credit.of(source).name
        used = (one.revision for one in self.credits or () if one.name == name and one.revision)
        revision = next(used, None)
        is_same = source in (self.settings["Model.weights"], self.settings["Recipe.teacher"])
        return f"{name}@{revision}" if revision and is_same else source

    @property
    def identity(self) -> str:
        """A run from before `run_id` is known by its first launch."""
        return self.run_id or f"started at {self.launches[0].started_at if self.launches else ''}"


class LabelScores(Record):
    """A score is None where it would divide by zero."""

    images: int
    average_precision: float | None
    precision: float | None
    recall: float | None
    f1: float | None


Interval = tuple[float, float]


class Intervals(Record):
    """The 95% interval of each score of validation."""

    top_1_interval: Interval | None = None
    top_5_interval: Interval | None = None
    mean_class_top_1_interval: Interval | None = None
    mean_average_precision_interval: Interval | None = None
    mean_f1_interval: Interval | None = None


class ReliabilityBin(Record):
    probability: float
    right: float
    answers: int


class Reliability(Record):
    """How often the model was right on validation pictures, by how sure it was."""

    error: float
    """The mean gap between the two, which is the expected calibration error."""
    bins: list[ReliabilityBin]


class Scores(Intervals):
    loss: float | None
    top_1: float | None = None
    top_5: float | None = None
    """Both are None with several labels to a picture."""
    images: int
    mean_class_top_1: float | None = None
    """Validation gives the mean of each class's own top-1."""
    mean_average_precision: float | None = None
    mean_f1: float | None = None
    per_label: dict[str, LabelScores] | None = None
    """Validation gives these three with several labels to a picture."""

    @classmethod
    def from_sums(cls, sums: Sequence[float], multi_label: bool = False) -> Scores | None:
        loss, top_1, top_5, images = map(float, sums)
        if not images:
            return None
        return cls(
            loss=loss / images if math.isfinite(loss) else None,
            top_1=None if multi_label else top_1 / images,
            top_5=None if multi_label else top_5 / images,
            images=round(images),
        )

    @property
    def intervals(self) -> dict[str, Any]:
        return self.model_dump(include=set(Intervals.model_fields))

    @property
    def main_interval(self) -> Interval | None:
        return self.top_1_interval or self.mean_average_precision_interval

    def shown(self, measure: str) -> str:
        return format_score(getattr(self, measure), getattr(self, f"{measure}_interval"))

    def rank(self, measure: str) -> tuple[float, float]:
        """Higher is better. Ties go by loss, and the order of a sum breaks none."""
        value = getattr(self, measure)
        loss = math.inf if self.loss is None else self.loss
        return round((self.top_1 or 0) if value is None else value, 9), -loss


class Clock(Record):
    """Totals over all launches. Those of training count only what a checkpoint has kept."""

    train_seconds: float = 0
    """The time inside training steps, without start-up, compiling, evaluation or saving."""
    billed_seconds: float = 0
    """All the time from each launch on, whatever it went to."""
    input_wait_seconds: float = 0
    train_images: int = 0
    skipped_images: int = 0
    dollars: float | None = None
    train_dollars: float | None = None


class Epoch(Clock):
    epoch: float
    step: int
    learning_rate: float
    skipped_steps: int
    train: Scores | None
    validation: Scores | None
    evaluation: str | None = None
    plain_validation: Scores | None = None


class History(Document):
    epochs: list[Epoch] = []


class TrainedAs(Record):
    """All that is needed to use a checkpoint's weights, whatever the run has become since."""

    settings: dict[str, Any]
    data: DataDescription
    builder: str | None = None
    """The gin lines of a user's model."""


class Rewarming(Record):
    """After a run is lengthened, its rate rises from where it was to the new schedule."""

    step: int
    steps: int
    rate: float


class Progress(Record):
    """All that a run needs to continue, apart from its tensors."""

    step: int = 0
    origin: int = 0
    """The step at which epoch 0 began; not 0 only after a change of the steps in an epoch."""
    steps_per_epoch: int
    clock: Clock = Clock()
    epoch_sums: list[float] = [0, 0, 0, 0]
    """Loss, top-1 hits, top-5 hits and images of the epoch so far."""
    history: list[Epoch] = []
    classes_version: int = 0
    """The `classes_version` of run.json when these weights last trained."""
    validation_version: int = 0
    outdated_epochs: int = 0
    """So many of the history's first epochs were scored on other images or classes."""
    trained_as: TrainedAs | None = None
    """The launch in which these weights last trained. Earlier releases did not store it."""
    best_step: int | None = None
    rewarming: Rewarming | None = None
    cross_validation: Scores | None = None
    """A probe's, on its training pictures."""
    suspect_labels: int | None = None

    @property
    def current_epochs(self) -> list[Epoch]:
        return self.history[self.outdated_epochs :]

    @property
    def best(self) -> Epoch | None:
        """The best epoch. Earlier releases stored no `best_step`, and went by top-1."""
        scored = [
            (e.step == self.best_step, e.validation.top_1 or 0, -e.step, e)
            for e in self.current_epochs
            if e.validation
        ]
        return max(scored, key=lambda item: item[:3])[3] if scored else None

    @property
    def evaluations_since_best(self) -> int:
        best = self.best
        return sum(bool(e.validation) and e.step > best.step for e in self.history) if best else 0

    @property
    def last_evaluated(self) -> Epoch | None:
        return next((e for e in reversed(self.current_epochs) if e.validation), None)


class CheckpointMarker(Document):
    """This is written after a checkpoint's tensors, and a checkpoint counts only with it."""

    progress: dict[str, Any]
    """A `Progress`, kept as written so that its checksum holds in later releases."""
    progress_sha256: str


class Summary(Document, Intervals):
    status: Literal["running", "completed", "stopped", "failed"]
    step: int
    total_steps: int | None = None
    epoch: float = 0
    top_1: float | None = None
    top_5: float | None = None
    eval_images: int | None = None
    evaluation: str | None = None
    """What the recipe adds to a plain evaluation, if anything."""
    plain_top_1: float | None = None
    plain_top_5: float | None = None
    best_top_1: float | None = None
    best_step: int | None = None
    images_per_second: float | None = None
    input_wait_share: float | None = None
    train_seconds: float = 0
    billed_seconds: float = 0
    price_per_hour: float | None = None
    dollars: float | None = None
    skipped_steps: int = 0
    skipped_images: int = 0
    batch_norm_images: int | None = None
    weights_sha256: str | None = None
    notes: list[str] = []
    error: str | None = None
    stop_reason: str | None = None
    """Why it stopped before its last step, unless by a signal."""
    mean_class_top_1: float | None = None
    classes: int | None = None
    hours_left: float | None = None
    dollars_left: float | None = None
    """Both are forecasts, from the speed of the last launch."""
    best_by: str = "top_1"
    best_mean_class_top_1: float | None = None
    mean_average_precision: float | None = None
    mean_f1: float | None = None
    per_label: dict[str, LabelScores] | None = None
    plain_mean_average_precision: float | None = None
    best_mean_average_precision: float | None = None
    best_mean_f1: float | None = None
    best_interval: Interval | None = None
    plain_interval: Interval | None = None
    """These are of the score that `best_by` names, and of the plain top-1 or mAP."""
    cross_validation: Scores | None = None
    suspect_labels: int | None = None
    """How many training pictures a head that had not seen them would label otherwise."""
    reliability: Reliability | None = None


@dataclasses.dataclass(frozen=True)
class RunFolder:
    path: str

    @property
    def config(self) -> str:
        return storage.join(self.path, "operative_config.gin")

    @property
    def description(self) -> str:
        return storage.join(self.path, "run.json")

    @property
    def history(self) -> str:
        return storage.join(self.path, "history.json")

    @property
    def summary(self) -> str:
        return storage.join(self.path, "summary.json")

    @property
    def pictures(self) -> str:
        return storage.join(self.path, "pictures.json")

    @property
    def suspects(self) -> str:
        return storage.join(self.path, "suspect_labels.csv")

    @property
    def suspects_sheet(self) -> str:
        return storage.join(self.path, "suspect_labels.png")

    @property
    def checkpoints(self) -> str:
        return storage.join(self.path, "checkpoints")

    @property
    def tensorboard(self) -> str:
        return storage.join(self.path, "tensorboard")

    @property
    def data_index(self) -> str:
        return storage.join(self.path, "data_index")
