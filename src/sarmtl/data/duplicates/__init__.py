"""Find duplicate images, and images of the same object."""
