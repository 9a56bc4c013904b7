"""`doctor`: tells in under a minute whether a run will work here."""
