"""Running a trained policy outside of training: the Controller and its bundle."""
