"""Times the fused layers against the plain ones on a few of the run's blocks, at start-up.

The fused layers move fewer bytes, but only the device can say whether they are faster and right.
"""

from __future__ import annotations

import dataclasses
import functools
import gc
import logging
import operator
import statistics
import textwrap
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import tf_keras as keras

from trainer.config import Config
from trainer.datasets.cache import IndexCache
from trainer.models import resnet
from trainer.models.blueprint import STEM, Block, blocks, drop_rates, is_frozen
from trainer.models.factory import precision_policy
from trainer.models.fused_resnet import FusedResNet
from trainer.models.layers import dropout_seeded_by
from trainer.monitor import Monitor
from trainer.runtime.devices import Devices
from trainer.runtime.peers import Peers
from trainer.training import variables
from trainer.training.programs import compiled
from trainer.version import VERSION

log = logging.getLogger(__name__)

_ROUNDS, _SECONDS_PER_TURN = 5, 0.05
# The forms may differ by so many times what one rounding of the weights does to the plain one.
_ROUNDINGS = 4


class Comparison(NamedTuple):
    """The blocks that are timed together."""

    with_stem: bool
    blocks: list[Block]
    input_shape: tuple[int, ...]


def choose_layers(
    config: Config,
    devices: Devices,
    peers: Peers,
    micro_batch: int,
    cache: IndexCache,
    monitor: Monitor | None = None,
) -> Devices:
    """Returns the devices with the verdict among their choices, the same on all workers."""
    verdicts = peers.exchange(_verdict(config, devices, micro_batch, cache, monitor or Monitor()))
    won, reason = next((verdict for verdict in verdicts if not verdict[0]), verdicts[0])
    return devices.choosing(dataclasses.replace(devices.choices, fused_layers=won, race=reason))


def _verdict(
    config: Config, devices: Devices, micro_batch: int, cache: IndexCache, monitor: Monitor
) -> tuple[bool, str]:
    speedups, model = [], config.model
    device = [devices.hardware.name, devices.choices.precision, tf.__version__, VERSION]
    options = [model.blur, model.blur_pool, model.stochastic_depth, config.runtime.space_to_depth]
    for comparison in comparisons(config, micro_batch):
        key = ["race", device, options, comparison]
        if (result := cache.get(key)) is None:
            block = comparison.blocks[0].name
            log.info("Racing the fused layers against the plain ones on %s.", block)
            try:
                with monitor.task(f"Racing on {block}", 1):
                    result = _run(comparison, config, devices)
            except tf.errors.OpError as error:
                return False, f"the race failed with {type(error).__name__}: {_reason(error)}"
            finally:
                gc.collect()  # Frees the comparison's tensors before the step needs their memory.
            cache.put(key, result, "the result of the race")
        if not result["agree"]:
            return False, "the fused layers gave other gradients on this device"
        if result["speedup"] <= 1:
            return False, f"the fused layers were {result['speedup']:.2f} times as fast in a race"
        speedups.append(f"{result['speedup']:.2f}")
    return True, f"{' and '.join(speedups)} times as fast as the plain layers in a race"


def _reason(error: tf.errors.OpError) -> str:
    """TensorFlow puts a heading and the traceback of the graph before it, and the node after."""
    lines = [line for line in error.message.splitlines() if line[:1].isalpha()]
    own = [line for line in lines if not line.startswith(("Graph execution", "Detected at"))]
    return textwrap.shorten((own or [""])[0], 200)


def comparisons(config: Config, micro_batch: int) -> list[Comparison]:
    """The first block and two late ones, at the run's smallest size, where fusing gains least."""
    model, size = config.model, config.input.start_image_size or config.input.image_size
    every = list(blocks(model.name, model.version))
    stage = 4 if model.freeze == "layer3" else 3
    late = [block for block in every if block.name.startswith(f"layer{stage}")][1:3]
    side = -(-size // 2 ** (stage + 1))
    found = [Comparison(False, late, (micro_batch, side, side, late[0].units[0].inputs))]
    if not is_frozen(STEM.conv, model.freeze):
        found.append(Comparison(True, every[:1], (micro_batch, size, size, 3)))
    return found


def seconds_per_call(program: Callable[[], list[tf.Tensor]], calls: int) -> float:
    started = time.perf_counter()
    for _ in range(calls):
        gradients = program()
    min(gradients, key=lambda one: one.shape.num_elements()).numpy()  # Waits for the device.
    return (time.perf_counter() - started) / calls


def _run(comparison: Comparison, config: Config, devices: Devices) -> dict[str, Any]:
    strategy, on_tpu = devices.strategy, devices.hardware.kind == "tpu"
    if not on_tpu:  # Every further GPU would compile and tune the same programs again.
        strategy = tf.distribute.OneDeviceStrategy(strategy.extended.worker_devices[0])
    with strategy.scope(), precision_policy(devices.choices.precision):
        model = _network(comparison, config)
        values = tf.random.stateless_normal(comparison.input_shape, (0, 0))
        x = variables.new_variable(tf.cast(values, model.input.dtype), model.input.dtype)
    fused = FusedResNet(model, config.model, fuse_pooling=not on_tpu)
    seeds = np.arange(2 * comparison.input_shape[0]).reshape(-1, 2)

    def gradients(is_fused: bool) -> list[tf.Tensor]:
        inputs = variables.get(x)
        with tf.GradientTape() as tape, dropout_seeded_by(lambda: seeds[0], tf.constant(seeds)):
            tape.watch(inputs)
            if is_fused:
                y = fused.blocks(
                    fused.stem(inputs) if comparison.with_stem else inputs, comparison.blocks
                )
            else:
                y = model(inputs, training=True)
            # A loss that batch norm's own terms matter to, at a scale that suits float16.
            signs = np.resize([64, -64], y.shape[-1]).astype(np.float32)
            loss = tf.reduce_mean(tf.reduce_sum(tf.square(tf.cast(y, tf.float32)) * signs, -1))
        return tape.gradient(
            loss, model.trainable_variables + [inputs] * (not comparison.with_stem)
        )

    def program(is_fused: bool) -> Callable[[], list[tf.Tensor]]:
        on_device = compiled(functools.partial(gradients, is_fused), devices)

        def one_pass() -> list[tf.Tensor]:  # A TPU names its program after it, so not a lambda.
            return strategy.experimental_local_results(strategy.run(on_device))[0]

        traced = tf.function(one_pass, autograph=False)
        traced.get_concrete_function()  # Keras's layers are not to be traced from two threads.
        return traced

    def scale_weights(spread: float, shift: float = 0) -> None:
        for weight in model.trainable_variables:
            value, noise = variables.to_host(strategy, weight), random.normal(size=weight.shape)
            changed = value * (1 + spread * noise) + shift * noise * (value == 0)
            variables.from_host(strategy, weight, changed.astype(np.float32))

    random, programs = np.random.default_rng(0), [program(False), program(True)]
    scale_weights(0.2, shift=0.2)
    # The first call compiles, which the two do side by side. A TPU's cores take one at a time.
    threads = ThreadPoolExecutor(1 if on_tpu else 2)
    first_calls = threads.map(operator.call, programs)
    threads.shutdown(wait=False)  # A signal must not wait for a compile.
    plain, ours = first_calls
    # float32 products are rounded as float16 is on recent GPUs, and to bfloat16 on a TPU.
    scale_weights(2**-8 if on_tpu or devices.choices.precision == "mixed_bfloat16" else 2**-11)
    agree = bool(np.all(_distances(ours, plain) <= _ROUNDINGS * _distances(programs[0](), plain)))
    calls = int(np.clip(_SECONDS_PER_TURN / seconds_per_call(programs[0], 1), 1, 100))
    turns = ([seconds_per_call(one, calls) for one in programs] for _ in range(_ROUNDS))
    return {"agree": agree, "speedup": statistics.median(plain / ours for plain, ours in turns)}


def _distances(these: list[tf.Tensor], those: list[tf.Tensor]) -> np.ndarray:
    """They are taken on the device, since the input's gradient has hundreds of megabytes."""
    pairs = zip(these, those, strict=True)
    return np.array([tf.norm(tf.cast(a, tf.float32) - tf.cast(b, tf.float32)) for a, b in pairs])


def _network(comparison: Comparison, config: Config) -> keras.Model:
    # With a gamma of zero, most gradients would be zero too.
    model, rates = dataclasses.replace(config.model, zero_gamma=False), drop_rates(config.model)
    dtype = keras.mixed_precision.global_policy().compute_dtype
    x = inputs = keras.Input(comparison.input_shape[1:], dtype=dtype)
    if comparison.with_stem:
        x = resnet.stem(x, model, config.runtime.space_to_depth)
    for block in comparison.blocks:
        x = resnet.residual_block(x, block, model, rates[block.name])
    return keras.Model(inputs, x)
