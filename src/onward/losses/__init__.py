"""Built-in losses for classification, sequence modelling, segmentation and regression.

Each loss calls the model on the batch's `x` field and compares the outputs with its `y` field. Pass an
instance to `Trainer`, or name the class in a config as `loss: {use: onward.losses:Classification}`.
"""

from onward.losses.categorical import Classification, Segmentation, Sequence
from onward.losses.regression import Regression

__all__ = ["Classification", "Regression", "Segmentation", "Sequence"]
