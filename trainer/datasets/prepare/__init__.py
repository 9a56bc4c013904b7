"""Converts a data set of any format into shuffled shards: classic TFRecords, or decoded pixels."""
