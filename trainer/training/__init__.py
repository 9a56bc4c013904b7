"""What trains and evaluates. `train.py` is the whole of a run, and `step.py` one step of it."""
