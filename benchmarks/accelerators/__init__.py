"""The real GPU and TPU compilers, run without their devices. They time nothing."""
