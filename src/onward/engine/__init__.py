"""The compiled programs and the state that they act on. No files, no clock, no config."""
