"""Labels, augmentation and windows."""
