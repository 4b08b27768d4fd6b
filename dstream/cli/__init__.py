"""Floor 6: the dstream command."""
