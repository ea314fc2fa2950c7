"""Reading samples and batches, in a DataLoader's workers or in the training process."""
