"""Operations that XLA runs slowly on the CPU, and other ways to say them that it runs quickly."""
