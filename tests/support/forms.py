"""The same few pictures, under real ImageNet labels, in every form that people hold it in."""

import io
import json
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import scipy.io
from PIL import Image

from tests.support import data

# WordNet id, ImageNet label, and an id in a made-up devkit. They are the classes of ImageNet's
# first three validation images, in that order.
TRUTH = [("n01751748", 65, 490), ("n09193705", 970, 361), ("n02105855", 230, 171)]
CLASSES = sorted(wnid for wnid, _, _ in TRUTH)
LABEL = {wnid: label for wnid, label, _ in TRUTH}
BOX = (4, 2, 12, 8)


def _picture(number):
    return data.encode(Image.new("RGB", (16, 10), (20 * number, 255 - 20 * number, 7)))


TRAIN = [(f"{wnid}_{n}.JPEG", _picture(n), wnid) for n, wnid in enumerate(CLASSES * 3)]
VALIDATION = [
    (f"ILSVRC2012_val_{n:08}.JPEG", _picture(8 + n), wnid)
    for n, (wnid, _, _) in enumerate(TRUTH, start=1)
]
SPLITS = {"train": TRAIN, "validation": VALIDATION}


def tar(members, mode="w"):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode=mode) as archive:
        for name, member in members:
            info = tarfile.TarInfo(name)
            info.size = len(member)
            archive.addfile(info, io.BytesIO(member))
    return content.getvalue()


def _train_folders(root, inner=""):
    for name, content, wnid in TRAIN:
        data.write(root / "train" / wnid / inner / name, content)


def class_folders(root):
    _train_folders(root)
    for name, content, wnid in VALIDATION:
        data.write(root / "valid" / wnid / name, content)


def flat(root):
    _train_folders(root)
    for name, content, _ in VALIDATION:
        data.write(root / "val" / name, content)


def devkit_files(ids=(490, 361, 171)):
    synsets = np.array(
        [(number, wnid, "words") for wnid, _, number in TRUTH],
        [("ILSVRC2012_ID", "i4"), ("WNID", "O"), ("words", "O")],
    )
    meta = io.BytesIO()
    scipy.io.savemat(meta, {"synsets": synsets})
    truth = "".join(f"{number}\n" for number in ids).encode()
    folder = "ILSVRC2012_devkit_t12/data"
    return [
        (f"{folder}/meta.mat", meta.getvalue()),
        (f"{folder}/ILSVRC2012_validation_ground_truth.txt", truth),
    ]


def flat_with_devkit(root):
    flat(root)
    for name, content in devkit_files():
        data.write(root / name, content)


def archives(root):
    inner = [(f"{c}.tar", tar((n, x) for n, x, wnid in TRAIN if wnid == c)) for c in CLASSES[::-1]]
    data.write(root / "ILSVRC2012_img_train.tar", tar(inner))
    data.write(root / "ILSVRC2012_img_val.tar", tar((n, x) for n, x, _ in VALIDATION[::-1]))


def archives_with_devkit(root):
    archives(root)
    data.write(root / "ILSVRC2012_devkit_t12.tar.gz", tar(devkit_files(), "w:gz"))


def kaggle(root):
    flat(root / "ILSVRC/Data/CLS-LOC")
    data.write(root / "ILSVRC/Data/CLS-LOC/test/ILSVRC2012_test_00000001.JPEG", _picture(0))
    data.write(root / f"ILSVRC/Annotations/CLS-LOC/train/{CLASSES[0]}/a.xml", b"<annotation/>")
    for file, samples in (("val", VALIDATION), ("train", TRAIN[:2])):
        rows = [f"{n[:-5]},{wnid} 4 2 12 8 {wnid} 0 0 16 10 " for n, _, wnid in samples[::-1]]
        (root / f"LOC_{file}_solution.csv").write_text(
            "\n".join(["ImageId,PredictionString", *rows])
        )


def tiny_imagenet(root):
    _train_folders(root, "images")
    for name, _, wnid in TRAIN[:3]:
        (root / "train" / wnid / f"{wnid}_boxes.txt").write_text(f"{name}\t4\t2\t12\t8\n")
    for number, (_, content, _) in enumerate(VALIDATION):
        data.write(root / f"val/images/val_{number}.JPEG", content)
    rows = [f"val_{n}.JPEG\t{wnid}\t4\t2\t12\t8\n" for n, (_, _, wnid) in enumerate(VALIDATION)]
    (root / "val/val_annotations.txt").write_text("".join(rows))


def classic(root, synsets=True):
    box = dict(zip(("xmin", "ymin", "xmax", "ymax"), (0.25, 0.2, 0.75, 0.8), strict=True))
    for split, samples in SPLITS.items():
        records = [
            data.example(
                {"image/encoded": content, "image/class/label": LABEL[wnid] + 1}
                | {f"image/object/bbox/{side}": value for side, value in box.items()}
                | ({"image/class/synset": wnid, "image/filename": name} if synsets else {})
            )
            for name, content, wnid in samples
        ]
        data.write_records(root / f"{split}-00000-of-00001", records)


def classic_without_synsets(root):
    classic(root, synsets=False)


def tfds(root):
    folder = root / "imagenet2012/5.1.0"
    for split, samples in SPLITS.items():
        records = [
            data.example({"image": x, "label": LABEL[c], "file_name": n}) for n, x, c in samples
        ]
        data.write_records(folder / f"imagenet2012-{split}.tfrecord-00000-of-00001", records)
    test = data.example({"image": _picture(0), "label": -1})
    data.write_records(folder / "imagenet2012-test.tfrecord-00000-of-00001", [test])
    listed = [{"name": split, "shardLengths": [str(len(s))]} for split, s in SPLITS.items()]
    (folder / "dataset_info.json").write_text(
        json.dumps({"name": "imagenet2012", "splits": listed})
    )


def parquet(root):
    (root / "data").mkdir(parents=True)
    for split, samples in (SPLITS | {"test": TRAIN[:1]}).items():
        columns = {
            "image": [{"bytes": content, "path": name} for name, content, _ in samples],
            "label": [-1 if split == "test" else LABEL[wnid] for _, _, wnid in samples],
        }
        pq.write_table(pa.table(columns), root / f"data/{split}-00000-of-00001.parquet", 2)


def webdataset(root):
    for split, samples in SPLITS.items():
        members = [
            (f"{name[:-5]}.{kind}", member)
            for name, content, wnid in samples
            for kind, member in (("cls", b"%d" % LABEL[wnid]), ("jpg", content), ("json", b"{}"))
        ]
        data.write(root / f"imagenet1k-{split}-0000.tar", tar(members))


IN_PLACE = [
    class_folders,
    flat,
    flat_with_devkit,
    kaggle,
    tiny_imagenet,
    classic,
    classic_without_synsets,
    tfds,
]
PACKED = [archives, archives_with_devkit, parquet, webdataset]
