"""Floor 4: the batch loop, its clock and its rate control."""
