"""The mathematics, on arrays. Nothing here imports SB3 or Gymnasium."""
