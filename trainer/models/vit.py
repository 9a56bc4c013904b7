"""ViT, DeiT and DINOv2, and timm's and Transformers' weights. Only `build` imports TensorFlow.

One table holds all that is added to the patches. Its first rows are the class token and any
distillation token or registers, each with its own position embedding already added.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from trainer.config import Config, Model
from trainer.models import torch_format
from trainer.models.cards import Card
from trainer.models.positions import TABLE
from trainer.models.torch_format import Tensor, with_bias
from trainer.registry import NETWORKS

if TYPE_CHECKING:
    import tf_keras

_EXPANSION = 4
# By the number of tokens before the patches, timm's name for those after the class token.
_DISTILLED, _WITH_REGISTERS = 2, 5
_MORE_TOKENS = {_DISTILLED: "dist_token", _WITH_REGISTERS: "reg_token"}
# For each `model_type` of Transformers: the tokens, the layer scale, and the usual epsilon.
_MODEL_TYPES = {
    "vit": (1, False, 1e-12),
    "deit": (_DISTILLED, False, 1e-12),
    "dinov2": (1, True, 1e-6),
    "dinov2_with_registers": (_WITH_REGISTERS, True, 1e-6),
}
# Transformers' names become timm's by these substitutions, in this order.
_RENAMINGS = (
    (rf"^({'|'.join(_MODEL_TYPES)})\.", ""),
    (r"^embeddings\.", ""),
    (r"^patch_embeddings\.projection", "patch_embed.proj"),
    (r"^position_embeddings", "pos_embed"),
    (r"^distillation_token", "dist_token"),
    (r"^register_tokens", "reg_token"),
    (r"^encoder\.layer\.", "blocks."),
    (r"attention\.attention", "attn"),
    (r"attention\.output\.dense", "attn.proj"),
    (r"intermediate\.dense", "mlp.fc1"),
    (r"output\.dense", "mlp.fc2"),
    (r"layernorm_before", "norm1"),
    (r"layernorm_after", "norm2"),
    (r"layer_scale(\d)\.lambda1", r"ls\1.gamma"),
    (r"^layernorm", "norm"),
    (r"^(cls_)?classifier", "head"),
    (r"^distillation_classifier", "head_dist"),
)
_UNUSED = ("mask_token", "pooler.")  # No classifier reads these.


def build(config: Config, num_classes: int) -> tf_keras.Model:
    import tf_keras as keras

    from trainer.models import layers

    def dense(name: str, units: int) -> Any:
        return layers.Dense(units, kernel_initializer=layers.small_normal(), name=name)

    def added(x: Any, branch: Any, scale_name: str, drop_rate: float) -> Any:
        branch = layers.LayerScale(name=scale_name)(branch) if options["scaled"] else branch
        return layers.residual(x, branch, drop_rate)

    model, options, size = config.model, config.model.network.options, config.input.image_size
    width, patch, tokens = options["width"], options["patch"], options["tokens"]
    images, patches = layers.image_input(size), (size // patch) ** 2
    unread = patches + tokens - _classifying_tokens(model)
    x = keras.layers.Conv2D(width, patch, patch, name="patch_embed.proj")(images)
    x = keras.layers.ZeroPadding1D((tokens, 0))(keras.layers.Reshape((patches, width))(x))
    x = layers.PositionEmbedding(name=TABLE.partition("/")[0])(x)
    for number, rate in enumerate(np.linspace(0, model.drop_path_rate, options["depth"]).tolist()):
        block = f"blocks.{number}"
        branch = layers.layer_norm(model, f"{block}.norm1")(x)
        branch = layers.SelfAttention(options["heads"], f"{block}.attn")(branch)
        x = added(x, branch, f"{block}.ls1", rate)
        if number == options["depth"] - 1 and model.pooling == "token":
            # Nothing reads the patches after the last attention.
            x = keras.layers.Cropping1D((0, unread))(x)
        branch = layers.layer_norm(model, f"{block}.norm2")(x)
        branch = layers.Gelu()(dense(f"{block}.mlp.fc1", _EXPANSION * width)(branch))
        x = added(x, dense(f"{block}.mlp.fc2", width)(branch), f"{block}.ls2", rate)
    x = layers.layer_norm(model, "norm")(x)
    if model.pooling == "token":
        features = keras.layers.Flatten()(x)
    else:
        first = keras.layers.Flatten()(keras.layers.Cropping1D((0, unread))(x))
        mean = keras.layers.GlobalAveragePooling1D()(keras.layers.Cropping1D((tokens, 0))(x))
        features = keras.layers.Concatenate()([first, mean])
    return layers.with_head(images, features, model, num_classes)


def _classifying_tokens(model: Model) -> int:
    """A distilled DeiT averages two heads, which is one head on both of their tokens."""
    return 2 if model.network.options["tokens"] == _DISTILLED else 1


def network_in(card: Card) -> dict[str, Any] | None:
    if card.model_type in _MODEL_TYPES:
        return _network_of_transformers(card)
    # The first DeiTs are plain ViTs, and the image size changes only the position embeddings.
    name = re.sub(r"^deit(_[a-z]+_patch)", r"vit\1", card.architecture or "")
    name = re.sub(r"_384$", "_224", name)
    if name not in _networks():
        return None
    card.require_timm_arguments({"global_pool": "token"}, free=("img_size", "dynamic_img_size"))
    return {"Model.name": name}


def _networks() -> dict[str, Mapping[str, Any]]:
    return {name: one.options for name, one in NETWORKS.items() if one.builder == "vit:build"}


def _network_of_transformers(card: Card) -> dict[str, Any]:
    given, (tokens, scaled, epsilon) = card.config, _MODEL_TYPES[card.model_type or ""]
    width = given.get("hidden_size", 768)
    plain = {"hidden_act": "gelu", "qkv_bias": True, "num_channels": 3, "use_swiglu_ffn": False}
    plain |= {"mlp_ratio": _EXPANSION, "intermediate_size": _EXPANSION * width}
    if scaled:  # DINOv2 goes by the ratio, whatever else its file says.
        del plain["intermediate_size"]
    card.require(given, plain | {"num_register_tokens": tokens - 1})
    [task] = given.get("architectures") or ["Model"]
    if not task.endswith(("Model", "ForImageClassification", "WithTeacher")):
        raise card.refusal(f"is a {task}, which is neither a backbone nor a classifier")
    shape = {
        "width": width,
        "depth": given.get("num_hidden_layers", 12),
        "heads": given.get("num_attention_heads", 12),
        "patch": given.get("patch_size", 14 if card.model_type == "dinov2" else 16),
    }
    wanted = shape | {"tokens": tokens, "scaled": scaled}
    name = next((name for name, options in _networks().items() if options == wanted), None)
    if name is None:
        sizes = ", ".join(f"{key} {value}" for key, value in shape.items())
        raise card.refusal(f"is a {card.model_type} of {sizes}, which is none of the usual sizes")
    reads_patches = scaled and task.endswith("ForImageClassification")
    return {
        "Model.name": name,
        "Model.layer_norm_epsilon": given.get("layer_norm_eps", epsilon),
        "Model.pooling": "token_and_mean" if reads_patches else "token",
    }


def _tensors(model: Model) -> Iterator[Tensor]:
    """All but the table and the head."""
    options = model.network.options
    width, patch = options["width"], options["patch"]
    yield from with_bias("patch_embed.proj", width, 3, patch, patch)
    for block in (f"blocks.{number}" for number in range(options["depth"])):
        yield from with_bias(f"{block}.norm1", width) + with_bias(f"{block}.norm2", width)
        yield from with_bias(f"{block}.attn.qkv", 3 * width, width, ours=f"{block}.attn/qkv")
        yield from with_bias(f"{block}.attn.proj", width, width, ours=f"{block}.attn/proj")
        yield from with_bias(f"{block}.mlp.fc1", _EXPANSION * width, width)
        yield from with_bias(f"{block}.mlp.fc2", width, _EXPANSION * width)
        for scale in ("ls1", "ls2") if options["scaled"] else ():
            yield Tensor(f"{block}.{scale}.gamma", f"{block}.{scale}/gamma", (width,))
    yield from with_bias("norm", width)


def _token_counts(model: Model) -> dict[str, int]:
    tokens = model.network.options["tokens"]
    return {"cls_token": 1} | ({_MORE_TOKENS[tokens]: tokens - 1} if tokens > 1 else {})


def _under_timms_names(stored: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    renamed = {}
    for key, value in stored.items():
        for pattern, replacement in _RENAMINGS:
            key = re.sub(pattern, replacement, key)
        if not key.startswith(_UNUSED):
            renamed[key] = value
    for key in [key for key in renamed if ".query." in key]:
        parts = [key.replace("query", part) for part in ("query", "key", "value")]
        shapes = {renamed[part].shape if part in renamed else () for part in parts}
        if len(shapes) == 1 and () not in shapes:  # Otherwise they are named as misfits.
            renamed[key.replace("query", "qkv")] = np.concatenate([renamed.pop(p) for p in parts])
    return renamed


def read(
    stored: Mapping[str, np.ndarray], model: Model, source: str, with_head: bool
) -> dict[str, np.ndarray]:
    stored = _under_timms_names(stored)
    stored = {k: v for k, v in stored.items() if with_head or not k.startswith("head")}
    width, tokens = model.network.options["width"], _token_counts(model)
    rows = np.size(stored.get("pos_embed", ())) // width
    # Some have no position embedding for their first tokens, and registers never have one.
    patches = max(math.isqrt(rows), 1) ** 2
    placed = min(max(rows - patches, 0), _classifying_tokens(model))
    possible = ["head", "head_dist"][: _classifying_tokens(model)]
    heads = [head for head in possible if f"{head}.bias" in stored]
    classes, tensors = np.size(stored.get("head.bias", ())), list(_tensors(model))
    inputs = width * (2 if model.pooling == "token_and_mean" else 1)
    of_heads = [tensor for head in heads for tensor in with_bias(head, classes, inputs)]
    shapes = {tensor.theirs: tensor.shape for tensor in tensors + of_heads}
    shapes |= {name: (1, count, width) for name, count in tokens.items()}
    shapes["pos_embed"] = (1, placed + patches, width)
    torch_format.check_shapes(stored, shapes, model.name, source)

    first = np.concatenate([stored[name][0] for name in tokens]).astype(np.float32)
    positions = stored["pos_embed"][0].astype(np.float32)
    first[:placed] += positions[:placed]
    variables = torch_format.in_our_layout(stored, tensors)
    variables[TABLE] = np.concatenate([first, positions[placed:]])
    if heads:
        # Transformers' DeiT may classify from the class token alone.
        kernels = [stored.get(f"{h}.weight", np.zeros((classes, inputs))).T for h in possible]
        variables["fc/kernel"] = np.concatenate(kernels).astype(np.float32) / len(heads)
        variables["fc/bias"] = np.array([stored[f"{h}.bias"] for h in heads], np.float32).mean(0)
    return variables


def for_timm(variables: Mapping[str, np.ndarray], model: Model) -> dict[str, np.ndarray]:
    tokens, count = model.network.options["tokens"], _classifying_tokens(model)
    first, positions = np.split(variables[TABLE][None], [tokens], 1)
    if tokens != _WITH_REGISTERS and not model.name.startswith("deit3"):
        positions = np.concatenate([np.zeros_like(first), positions], 1)
    own = dict(zip(_token_counts(model), np.split(first, [1], 1), strict=False))
    own["pos_embed"] = positions
    kernels = np.split(variables["fc/kernel"] * count, count)
    for head, kernel in zip(("head", "head_dist"), kernels, strict=False):
        own |= {f"{head}.weight": kernel.T, f"{head}.bias": variables["fc/bias"]}
    own = {name: np.ascontiguousarray(value) for name, value in own.items()}
    return torch_format.in_their_layout(variables, _tensors(model)) | own
