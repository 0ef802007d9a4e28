"""Built-in losses for classification, multi-label classification, sequences, segmentation and regression.

Each loss calls the model on the batch's `x` field and compares the outputs with its `y` field. Pass an
instance to `Trainer`, or name the class in a config as `loss: {use: onward.losses:Classification}`.
"""

from onward.losses.categorical import Classification, Segmentation, Sequence
from onward.losses.multi_label import MultiLabel
from onward.losses.regression import Regression

__all__ = ["Classification", "MultiLabel", "Regression", "Segmentation", "Sequence"]
