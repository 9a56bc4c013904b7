"""Runs `train` for some steps, and prints when each compiled loop began and ended.

python -m benchmarks.timed_training STEPS BINDING...
"""

import contextlib
import json
import os
import signal
import sys
import tempfile
import time
from typing import Any

import psutil

import trainer
from trainer.errors import Stopped

if __name__ == "__main__":
    launched, loops = psutil.Process().create_time(), []
    with tempfile.TemporaryDirectory() as run_folder:
        config = trainer.load_config([], [f"Run.model_dir = '{run_folder}'", *sys.argv[2:]])
        from trainer.training.step import TrainStep

        def timed(self: TrainStep, batches: Any, steps: int, run: Any = TrainStep.run) -> Any:
            started, result = time.time(), run(self, batches, steps)
            loops.append([started - launched, time.time() - launched, float(result.sums[-1])])
            if sum(loop[2] for loop in loops) >= int(sys.argv[1]) * config.recipe.batch_size:
                os.kill(os.getpid(), signal.SIGTERM)
            return result

        TrainStep.run = timed
        with contextlib.suppress(Stopped):
            trainer.train(config)
    print(json.dumps({"loops": loops}), flush=True)
    os._exit(0)  # TensorFlow's teardown can wait for a worker that is gone.
