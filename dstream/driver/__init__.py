"""The batch loop, its clock and its rate control."""
