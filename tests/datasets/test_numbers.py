"""Labels that are bare numbers get names only from the data or from the user."""

import json

import pytest

from tests.datasets.test_layouts import PETS, RIGHT, build, indexed, labels, picture
from tests.support import data
from trainer.datasets.labels.classes import imagenet_classes, labels_in
from trainer.errors import UsageError

# The tench, the sea snake and the alp.
WORDNET_IDS = {0: "n01440764", 65: "n01751748", 970: "n09193705"}


def shards_of(root, numbers, shards=1):
    samples = [(picture(place), number) for place, number in enumerate(numbers)]
    counts = [len(samples), *[0] * (shards - 1)]
    return data.write_shards(root, "validation", samples, counts, classes=None)


def scored_as(images):
    return list(labels(images)["validation"].values())


def test_scattered_numbers_stay_numbers_until_the_user_says_whose_they_are(tmp_path):
    root = shards_of(tmp_path, WORDNET_IDS)
    images = indexed(root)
    assert images.classes == scored_as(images) == ["0", "65", "970"]
    with pytest.raises(UsageError, match="set Input.class_list = 'imagenet'"):
        images.for_model(imagenet_classes())
    assert scored_as(indexed(root, class_list="imagenet")) == list(WORDNET_IDS.values())
    assert scored_as(indexed(root, num_classes=1000)) == ["0", "65", "970"]


@pytest.mark.parametrize(("shards", "names"), [(1, ["0", "65"]), (128, ["n01440764", "n01751748"])])
def test_a_thousand_numbers_are_imagenets_only_under_its_file_names(tmp_path, shards, names):
    images = indexed(shards_of(tmp_path, range(1000), shards), scan=True)
    assert [images.classes[0], images.classes[65]] == names
    assert labels_in(imagenet_classes(), images.classes, images.numbered) == list(range(1000))


def test_numbers_are_not_taken_for_the_outputs_of_a_model_with_names(tmp_path):
    root = shards_of(tmp_path / "data", [0, 1, 2])
    with pytest.raises(UsageError, match="what the numbers mean, set Input.class_list"):
        indexed(root).for_model(["cat", "dog", "fox"])
    (tmp_path / "classes.json").write_text(json.dumps(["fox", "cat", "dog"]))
    images = indexed(root, class_list=str(tmp_path / "classes.json"), label_base=1)
    assert scored_as(images.for_model(["cat", "dog", "fox"])) == ["fox", "cat", "dog"]


def test_numbers_in_a_table_are_not_taken_for_places_among_the_folders(tmp_path):
    root = build(tmp_path, PETS | {"val.txt": "x.jpg 1\ny.jpg 0", "order": "dog\ncat"})
    with pytest.raises(UsageError, match="Nothing says .*Input.class_list.*Input.label_base = 0"):
        indexed(root)
    assert labels(indexed(root, label_base=0)) == RIGHT
    assert scored_as(indexed(root, class_list="order")) == ["cat", "dog"]
