"""The dstream command."""
