"""The position in the training data: following a Trainer, saving it, and putting the Trainer back."""
