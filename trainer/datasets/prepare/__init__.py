"""Converts a data set of any form into shuffled shards: classic TFRecords, or decoded pixels."""
