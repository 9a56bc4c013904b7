"""One file for each format: a `Source` that finds it, and the `Split` that it is read through."""
