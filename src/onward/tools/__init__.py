"""What is done with a run after it has trained."""
