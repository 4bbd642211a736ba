"""From bytes to a call of an operation, and from its result to bytes."""
