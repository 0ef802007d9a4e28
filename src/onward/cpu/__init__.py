"""What makes training faster on a CPU: rewritten operations, chunks of updates, and the allocator."""
