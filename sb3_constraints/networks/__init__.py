"""The small MLP, its action distributions and Adam, written once for the learners and the shield."""
