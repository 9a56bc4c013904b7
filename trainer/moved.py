"""Released import paths and names, and where they live now. Nothing in the package uses them."""

from __future__ import annotations

import importlib
import importlib.machinery
import operator
import pkgutil
import sys
from types import ModuleType
from typing import Any

# Below `trainer`. An entry is "module", "module:name" or "module:Class.member", and a name that
# left a module which has itself moved is listed under the module's new path.
MOVED = {
    "config.sections:Config": "config.settings:Config",
    "config.user_code:Builder": "config.user_code:UserCode",
    "config.user_code:as_builder": "config.user_code:described",
    "config.user_code:load_builder": "moved:load_builder",
    "config.validation:build": "config.settings:build",
    "datasets.archives": "datasets.formats.archives",
    "datasets.classes": "datasets.labels.classes",
    "datasets.devkit": "datasets.labels.devkit",
    "datasets.folders": "datasets.formats.folders",
    "datasets.formats.archives:WebDataset": "datasets.formats.webdataset:WebDataset",
    "datasets.image_set:BOX_KEYS": "datasets.tfrecord:BOX_KEYS",
    "datasets.image_set:CLASSIC_KEYS": "datasets.tfrecord:CLASSIC_KEYS",
    "datasets.image_set:FileSplit": "datasets.split:FileSplit",
    "datasets.image_set:Item": "datasets.samples:Item",
    "datasets.image_set:MemberSplit": "datasets.formats.archives:MemberSplit",
    "datasets.image_set:ParquetSplit": "datasets.formats.parquet:ParquetSplit",
    "datasets.image_set:RecordKeys": "datasets.tfrecord:RecordKeys",
    "datasets.image_set:RecordSplit": "datasets.formats.tfrecords:RecordSplit",
    "datasets.image_set:SYNSET_KEY": "datasets.tfrecord:SYNSET_KEY",
    "datasets.image_set:StoredSplit": "datasets.split:Split",
    "datasets.label_files": "datasets.labels.label_files",
    "datasets.parquet": "datasets.formats.parquet",
    "datasets.prepare.catalogue:Catalogue": "datasets.split:Catalogue",
    "datasets.prepare.catalogue:catalogue": "moved:catalogue",
    "datasets.prepare.job": "datasets.prepare.convert",
    "datasets.samples:from_record": "datasets.formats.tfrecords:from_record",
    "datasets.samples:items_of": "moved:items_of",
    "datasets.samples:parts_of": "moved:parts_of",
    "datasets.shards": "datasets.formats.tfrecords",
    "datasets.source:SPLIT_FOLDERS": "moved:SPLIT_FOLDERS",
    "datasets.tfds": "datasets.formats.tfds",
    "models.tracing:forward": "tf_internals:forward",
    "pipeline.batches:PADDING": "pipeline.readers:PADDING",
    "pipeline.reading:in_order": "moved:in_order",
    "pipeline.reading:loader": "moved:loader",
    "runs.recorder:Ledger": "runs.recorder:Recorder",
    "runs.recorder:Recorder.epoch_is_open": "evaluation_is_pending",
    "runs.resuming:record_failure": "runs.recorder:record_failure",
    "training.assembly:fitting": "training.plan:fitting",
    "training.assembly:footprint_of": "models.footprint:footprint_of",
    "training.assembly:footprints_of": "models.footprint:footprints_of",
    "training.assembly:layout_of": "training.plan:layout_of",
    "training.assembly:open_devices": "runtime.devices:open_devices",
    "training.checkpoints": "runs.checkpoints",
    "training.continuity": "runs.resuming",
    "training.delivery:deliver": "runs.recorder:copy_run",
    "training.evaluation": "training.evaluator",
    "training.event_log": "runs.event_log",
    "training.guard": "training.loss_scaler",
    "training.job:Job": "training.preflight:Job",
    "training.journal:Journal": "moved:Journal",
    "training.launch:evaluate": "training.evaluate:evaluate",
    "training.launch:train": "training.train:train",
    "training.ledger": "runs.recorder",
    "training.loop:TrainingLoop": "moved:TrainingLoop",
    "training.loss_scaler:NumberGuard": "training.loss_scaler:LossScaler",
    "training.losses:to_scores": "records.run:Scores.of_sums",
    "training.optimizer:Optimizer": "training.updater:Updater",
    "training.pacing:Pacer.agree": "sync",
    "training.profiler:ProfilerWindow": "runs.tensorboard:ProfilerWindow",
    "training.scoring": "training.losses",
    "training.session:dry_run": "training.train:describe",
    "training.session:evaluate": "training.evaluate:score",
    "training.session:train": "training.train:run",
    "training.state:TrainState.guard": "loss_scaler",
    "training.state:model_tensors": "runs.checkpoints:model_tensors",
    "training.state:weights_sha256": "runs.checkpoints:weights_sha256",
    "training.state:with_average": "runs.checkpoints:with_average",
    "training.trained_model": "runs.trained_model",
    "training.updater:Updater.velocities": "momentum",
}


def install() -> None:
    sys.meta_path.insert(0, _Finder())


def _now(path: str) -> Any:
    return pkgutil.resolve_name(f"trainer.{path}")


class _Finder:
    """Serves a moved module under its old name, and gives the others back the names they lost."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        short = name.removeprefix("trainer.")
        if short == name or not any(key.partition(":")[0] == short for key in MOVED):
            return None
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path)
        spec = spec or importlib.machinery.ModuleSpec(name, None)
        spec.loader = _Loader(short, spec.loader)
        return spec


class _Loader:
    def __init__(self, short: str, real: Any) -> None:
        self._short, self._real = short, real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def create_module(self, spec: Any) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if self._short in MOVED:
            sys.modules[module.__name__] = _now(MOVED[self._short])
            return
        if self._real:
            self._real.exec_module(module)
        prefix = f"{self._short}:"
        lost = {
            key.removeprefix(prefix): new for key, new in MOVED.items() if key.startswith(prefix)
        }
        for old, new in lost.items():
            if "." in old:
                owner, member = old.split(".")
                kind = getattr(module, owner)
                setattr(kind, member, getattr(kind, new, property(operator.attrgetter(new))))

        def find(name: str) -> Any:
            if name == "__all__" and not self._real:
                return list(lost)
            if name not in lost:
                raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
            return _now(lost[name])

        module.__getattr__ = find  # type: ignore[method-assign]


# What follows takes the released arguments to code that now has another shape.

SPLIT_FOLDERS = {
    "train": ("train", "training", "ilsvrc2012_img_train"),
    "validation": ("val", "valid", "validation", "ilsvrc2012_img_val"),
}


def load_builder(reference: Any, origin: str, imports: Any, bindings: Any) -> Any:
    binding = _now("config.parsing:Binding")("Model.builder", reference, origin, False)
    return _now("config.user_code:resolve")([binding], imports, bindings)[binding.key]


def catalogue(split: Any, scratch: str, request: Any) -> Any:
    return split.catalogue(scratch, request)


def items_of(split: Any, indices: Any) -> Any:
    return split.items_at(indices)


def parts_of(split: Any) -> Any:
    return split.parts()


def in_order(split: Any, start: int, stop: int, parallel: int = 1) -> Any:
    return _now("pipeline.readers:reader_of")(split).in_order(start, stop, parallel)


def loader(split: Any, boxes: bool = False) -> Any:
    return _now("pipeline.readers:reader_of")(split).loader(boxes)


class Journal:
    def __init__(self, folder: Any, checkpoints: Any, lock: Any, plan: Any) -> None:
        self.writer = _now("runs.recorder:RunWriter")(folder, checkpoints, lock, plan)
        self.tensorboard_dir = _now("runs.tensorboard:log_folder")(plan.config, folder)
        self.board = _now("runs.tensorboard:TensorBoard")(
            self.tensorboard_dir, plan.config, lock.check
        )

    def begin(self, progress: Any, summary: Any, hardware: Any) -> None:
        self.writer.begin(progress, summary, hardware)
        self.board.rewind(progress)
        self.board.on_save(progress.step)

    def picture(self, tag: str, picture: Any) -> None:
        self.board.train.image(0, tag, picture)

    def loop(self, step: int, scores: Any, gauges: Any) -> None:
        self.writer.check()
        self.board.train.scalars(step, gauges)
        self.board.on_steps(step, scores.to_json() if scores else {})

    def epoch(self, history: Any) -> None:
        self.board.on_epoch(history[-1].to_json())
        self.writer.history(history)

    def save(self, checkpoint: Any, summary: Any) -> None:
        self.board.on_save(summary.step)
        self.writer.save(checkpoint, summary)

    def wait(self) -> None:
        self.writer.wait()

    def settle(self) -> None:
        self.writer.settle()
        self.board.on_end({"status": "failed", "step": 0})


class TrainingLoop:
    def __init__(
        self,
        plan: Any,
        state: Any,
        train_step: Any,
        feed: Any,
        evaluator: Any,
        ledger: Any,
        pacer: Any,
        profiler: Any,
        monitor: Any,
        journal: Any,
    ) -> None:
        self.ledger, self.profiler, self.journal = ledger, profiler, journal
        ledger.writer = journal and journal.writer
        callbacks = _now("runs.callbacks:Callbacks")(
            [profiler, *([journal.board] if journal else [])]
        )
        self._loop = _now("training.train:TrainingLoop")(
            plan, state, train_step, feed, evaluator, ledger, pacer, monitor, callbacks
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loop, name)

    @property
    def step(self) -> int:
        return self._loop.step

    def run(self) -> Any:
        self.profiler.before_loop(self.step)
        summary = self._loop.run()
        self.profiler.close()
        return summary

    def save(self, status: str, wait: bool = False) -> Any:
        return self._loop.save(status, wait)

    def summary(self, status: str) -> Any:
        return self._loop.summary(status)
