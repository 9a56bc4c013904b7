"""The `resnet-trainer` command. It imports the rest lazily, so that it answers at once."""
