"""What the shield knows of the dynamics: a slow model, and a fast correction of it."""
