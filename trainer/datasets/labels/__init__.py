"""What says which class an image has: class lists, label files and ImageNet's devkit."""
