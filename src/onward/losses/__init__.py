"""Ready losses. Each calls the model on the batch's `x`, and compares the outputs with its `y`."""

from onward.losses.categorical import Classification, Segmentation, Sequence
from onward.losses.regression import Regression

__all__ = ["Classification", "Regression", "Segmentation", "Sequence"]
