"""RandAugment, TrivialAugment, colour jitter and erasing: the choices, and the pixels."""
