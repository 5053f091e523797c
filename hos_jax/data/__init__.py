"""From files to batches: layouts, the image table, the cache, sampling and augmentation."""
