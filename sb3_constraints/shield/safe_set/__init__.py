"""The safe set: given by the user, or learned from examples."""
