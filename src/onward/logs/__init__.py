"""What a run writes about itself: metrics files, the terminal display, TensorBoard and trackers."""
