"""`doctor`: tells within minutes whether a run will work here."""
