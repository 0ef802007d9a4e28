"""A managed run: its plan, its loop, and the periodic tasks between updates. Start reading at `loop.py`."""
