"""Converts a data set of any form into shuffled shards in the classic format."""
