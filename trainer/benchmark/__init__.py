"""Times the step and the pipeline that training uses, over a sweep or in search of settings."""
