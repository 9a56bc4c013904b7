import pytest

import trainer
from benchmarks import shards
from tests.support import data, runs

JPEGS = [content for content, _ in data.pictures(13, 0)]


@pytest.mark.parametrize("form", ["shards", "folders"])
def test_training_reads_every_repeated_picture(tmp_path, monkeypatch, form):
    monkeypatch.setattr(shards, "RECORDS_PER_SHARD", 10)
    if form == "shards":
        shards.write_shards(JPEGS, tmp_path)
    else:
        shards.write_folders(JPEGS, tmp_path, 160)
    plan = trainer.train(runs.config(tmp_path, None), dry_run=True)
    assert (plan["train_images"], plan["validation_images"]) == (160, 10)
