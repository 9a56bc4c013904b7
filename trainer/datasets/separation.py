"""Keeps scored pictures out of training, and chooses the pictures to hold out.

Names and paths play no part, so every run makes the same choice. Exact copies and groups may cost
a training picture or stop a run. A likeness is a guess, so it only keeps pictures on one side.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trainer.datasets import identities, likeness, picture_table
from trainer.datasets.image_set import ImageSet
from trainer.datasets.source import Request
from trainer.errors import UsageError, abridge
from trainer.monitor import counted
from trainer.records.pictures import NO_ROWS, SPLIT_CODES, exact_digests

_NO_GROUPS = "If that column holds no groups, set Input.group_column = None."
# A chain of look-alikes, such as a film's frames, must not swallow the set.
_LARGEST_SHARE_ALIKE, _LARGEST_ANYWAY, _FEWEST_OF_A_TEMPLATE = 0.2, 8, 4


class Units(NamedTuple):
    """For each picture, the least digest among those that it is tied to, in three strengths."""

    copies: np.ndarray
    with_groups: np.ndarray
    with_alike: np.ndarray

    def at(self, rows: np.ndarray | slice) -> Units:
        return Units(*(one[rows] for one in self))

    def meet(self, other: Units) -> Units:
        """Whether each picture is tied to one of the others, in each strength."""
        return Units(*(np.isin(own, theirs) for own, theirs in zip(self, other, strict=True)))


def find_units(rows: np.ndarray, labels: np.ndarray) -> Units:
    """`labels` has the first rows' classes. A whole class of look-alikes shares a template."""
    digests = exact_digests(rows)
    copies = [_equal_pairs(rows["pixels"]), _equal_pairs(rows["file"])]
    groups, alike = _equal_pairs(rows["group"]), likeness.alike_pairs(rows["likeness"])
    _, chains = np.unique(_joined(digests, [alike]), return_inverse=True)
    sizes = np.bincount(chains[np.unique(digests, return_index=True)[1]], minlength=len(rows))
    is_template = sizes > max(_LARGEST_SHARE_ALIKE * sizes.sum(), _LARGEST_ANYWAY)
    classes, met = np.unique(np.stack([labels, chains[: len(labels)]]), axis=1)
    _, firsts, counts = np.unique(classes, return_index=True, return_counts=True)
    whole = met[firsts[counts == 1]]
    is_template[whole] |= sizes[whole] >= _FEWEST_OF_A_TEMPLATE
    alike = alike[~is_template[chains[alike[:, 0]]]]
    return Units(*(_joined(digests, copies + more) for more in ([], [groups], [groups, alike])))


def units_of(images: ImageSet, name: str) -> np.ndarray:
    """A number for each picture of a split, which its copies and its group share."""
    if (rows := images.identities.get(name)) is None:
        return np.arange(images.splits[name].images)
    return find_units(rows, rows["label"][: 0 if images.multi_label else None]).with_alike


def has_trained_on(earlier: np.ndarray, images: ImageSet) -> bool:
    """Whether a run with this table has trained on any training picture, or on its group."""
    own = images.identities.get("train", NO_ROWS)
    rows = np.concatenate([own, earlier[earlier["split"] == SPLIT_CODES["train"]]])
    units = find_units(rows, own["label"][: 0 if images.multi_label else None]).with_alike
    return bool(np.isin(units[: len(own)], units[len(own) :]).any())


def _equal_pairs(digests: np.ndarray) -> np.ndarray:
    _, firsts, own = np.unique(digests, return_index=True, return_inverse=True)
    return np.stack([np.arange(len(digests)), firsts[own]], 1)[digests != 0]


def _joined(digests: np.ndarray, pairs: list[np.ndarray]) -> np.ndarray:
    from scipy.sparse import coo_array, csgraph

    ends, count = np.concatenate(pairs).T, len(digests)
    graph = coo_array((np.ones(ends.shape[1], bool), tuple(ends)), (count, count))
    components = csgraph.connected_components(graph, directed=False)[1]
    least = np.full(count, np.iinfo(np.uint64).max, np.uint64)
    np.minimum.at(least, components, digests)
    return least[components]


def separate(images: ImageSet, request: Request) -> None:
    """Holds out a validation split if one is asked for, and leaves out what would leak."""
    fraction = None if request.scores_test else request.options.holdout_fraction
    holds_out = fraction and "train" in images.table and "validation" not in images.splits
    has_both = {"train", "validation"} <= set(images.splits)
    has_groups = any(rows.groups for rows in images.table.values())
    if images.is_official_imagenet or not (
        holds_out or has_both or has_groups or len(request.earlier)
    ):
        return
    own = {name: identities.identify(images, name, request) for name in images.splits}
    if "test" in images.table and "train" in own:
        own["test"] = identities.identify_test(images, request)
    images.identities = own
    labels = next(iter(own.values()), NO_ROWS)["label"]
    rows = np.concatenate([*own.values(), request.earlier])
    every = find_units(rows, labels[:0] if images.multi_label else labels)
    ends = [0, *itertools.accumulate(map(len, own.values())), None]
    *parts, earlier = (every.at(slice(*span)) for span in itertools.pairwise(ends))
    units = dict(zip(own, parts, strict=True))
    was_trained = request.earlier["split"] == SPLIT_CODES["train"]
    trained, held = earlier.at(was_trained), earlier.at(~was_trained)

    if "validation" in units:
        _leave_out_trained(images, units, trained)
    for scored in ("validation", "test"):
        if {"train", scored} <= set(units) and not images.is_settled:
            _leave_out_copies(images, units, scored)
    if fraction and holds_out:
        draws = "train" in request.splits or not len(request.earlier)
        _hold_out(images, units["train"], fraction * draws, trained, held)
    elif "validation" in units and not (images.is_settled and has_both):
        _leave_out_alike(images, units, trained)


def _hold_out(images: ImageSet, units: Units, fraction: float, trained: Units, held: Units) -> None:
    """With a fraction of 0, only what has been held out before is held out."""
    labels, was_trained, was_held = (
        images.identities["train"]["label"],
        *map(units.meet, (trained, held)),
    )
    is_held = was_held.with_alike & ~was_trained.with_alike
    if fraction:
        outputs = images.label_sets or [[label] for label in range(len(images.classes))]
        pictures = [outputs[label] for label in labels.tolist()]
        is_held = choose_held_out(
            units.with_alike, pictures, fraction, was_trained.with_alike, is_held
        )
    groups = np.count_nonzero(np.unique(images.identities["train"]["group"]))
    if not is_held.any():
        cause = f"each class has a single picture or group. Add more. {_NO_GROUPS * bool(groups)}"
        if not fraction:
            cause = "none of those that the run held out is there. Restore them, or name other data"
        elif was_trained.with_alike.any():
            cause = "the run has trained on them. Add new pictures, or name other validation data"
        raise UsageError(f"No picture in {images.root} can be held out, as {cause.strip(' .')}.")
    if groups:
        images.add_caveat(f"The pictures of each of {groups:,} groups stay in the same split")
    is_left_out = was_held.copies & ~was_trained.copies & ~is_held
    if count := int(is_left_out.sum()):
        images.add_caveat(
            f"Both splits leave out {counted(count, 'picture')} that were held out, and are now "
            "tied to pictures that were trained on"
        )
    picture_table.divide(images, {"train": ~is_held & ~is_left_out, "validation": is_held})


def _leave_out_trained(images: ImageSet, units: dict[str, Units], trained: Units) -> None:
    """Removes from validation the pictures and groups that the weights have trained on."""
    is_known, leaks, _ = units["validation"].meet(trained)
    if not leaks.any() or (images.is_settled and "train" in units):
        return
    if leaks.all():
        raise UsageError(
            f"The run has trained on all {len(leaks):,} validation pictures in {images.root}, or "
            "on their groups, so they cannot show its accuracy. Name pictures that it has not "
            "seen. For `evaluate` to score these anyway, set Run.score_training_images = True."
        )
    images.trained_images += int(leaks.sum())
    images.add_caveat(
        f"The score leaves out {leaks.sum():,} of the {len(leaks):,} images, since the model has "
        f"trained on them{'' if is_known[leaks].all() else ' or on their groups'}"
    )
    _keep(images, units, "validation", ~leaks)


def _leave_out_alike(images: ImageSet, units: dict[str, Units], trained: Units) -> None:
    own = units["validation"]
    leaks = own.meet(trained).with_alike | own.meet(units.get("train", trained)).with_alike
    if leaks.all():
        images.add_caveat(
            f"All {len(leaks):,} images look like copies of training pictures, so the score is "
            "probably far too high"
        )
    elif leaks.any():
        images.trained_images += int(leaks.sum())
        images.add_caveat(
            f"The score leaves out {leaks.sum():,} of the {len(leaks):,} images, since they look "
            "like copies of training pictures",
            _examples(images, "validation", leaks),
        )
        _keep(images, units, "validation", ~leaks)


def _leave_out_copies(images: ImageSet, units: dict[str, Units], scored: str) -> None:
    """Removes from training the copies of a scored split's pictures, and their groups."""
    copies, leaks, _ = units["train"].meet(units[scored])
    if not leaks.any():
        return
    remedy = "remove that split and pass --holdout_fraction"
    if (same_group := leaks & ~copies).mean() > 0.5:
        raise UsageError(
            f"{same_group.sum():,} of the {len(leaks):,} training pictures in {images.root} belong "
            f"to groups that the {scored} split has too. Divide the data by group, or {remedy}. "
            + _NO_GROUPS
        )
    kinds = {f"copies of {scored} images": copies, f"in the {scored} images' groups": same_group}
    for kind, found in kinds.items():
        if found.any():
            text = f"Training leaves out {found.sum():,} images that are {kind}"
            images.add_caveat(text, _examples(images, "train", found))
    _keep(images, units, "train", ~leaks)
    counts = images.per_class.get("train")
    emptied = [name for name, n in images.per_output(counts).items() if not n] if counts else []
    if emptied or leaks.all():
        raise UsageError(
            f"Every training picture of {abridge(emptied) or 'every class'} in {images.root} is "
            f"also in the {scored} split, or in one of its groups. Score other pictures, or "
            f"{remedy}."
        )


def _examples(images: ImageSet, name: str, found: np.ndarray) -> str:
    names = images.table[name].names if name in images.table else ()
    return abridge(itertools.compress(names, found.tolist()), 3)


def _keep(images: ImageSet, units: dict[str, Units], name: str, kept: np.ndarray) -> None:
    images.keep(name, kept)
    units[name] = units[name].at(kept)


def choose_held_out(
    units: np.ndarray,
    labels: Sequence[Sequence[int]],
    fraction: float,
    is_trained: np.ndarray,
    is_held: np.ndarray,
) -> np.ndarray:
    """Returns a mask that holds out whole units, as near `fraction` of each class as they allow.

    `labels` has those of each picture. The units that are trained on or held out already stay so,
    and no label loses its last training picture.
    """
    totals = collections.Counter(itertools.chain.from_iterable(labels))
    # Sets of labels are too many and too small to share out, so each goes by its rarest label.
    strata = [min(own, key=lambda label: (totals[label], label), default=-1) for own in labels]
    sizes = collections.Counter(strata)
    quotas = {one: min(max(round(size * fraction), 1), size - 1) for one, size in sizes.items()}
    if any(len(own) != 1 for own in labels):  # One picture of each rare label would be too many.
        ends = np.ceil(np.cumsum([sizes[one] for one in sorted(sizes)]) * fraction)
        quotas = dict(zip(sorted(sizes), np.diff(ends, prepend=0).tolist(), strict=True))
    held = collections.Counter(itertools.compress(strata, is_held.tolist()))
    left = collections.Counter(itertools.chain(*itertools.compress(labels, (~is_held).tolist())))
    free = collections.defaultdict(list)
    is_free = np.flatnonzero(~is_trained & ~is_held)
    for unit, picture in sorted(zip(units[is_free].tolist(), is_free.tolist(), strict=True)):
        free[unit].append(picture)
    taken = is_held.copy()

    def take(pictures: list[int]) -> None:
        lost = collections.Counter(label for picture in pictures for label in labels[picture])
        if all(count < left[label] for label, count in lost.items()):
            taken[pictures] = True
            left.subtract(lost)
            held.update(strata[picture] for picture in pictures)

    for pictures in free.values():
        counts = collections.Counter(strata[picture] for picture in pictures)
        gaps = [(quotas[one] - held[one], count) for one, count in counts.items()]
        if sum(abs(gap - count) - abs(gap) for gap, count in gaps) < 0:
            take(pictures)
    # A class whose groups are all far above its share gives its smallest.
    for pictures in sorted(free.values(), key=len):
        own = {strata[picture] for picture in pictures}
        if not taken[pictures[0]] and any(quotas[one] and not held[one] for one in own):
            take(pictures)
    return taken
