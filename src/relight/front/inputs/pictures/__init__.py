"""From the pictures that a prompt names to the images that its record holds."""
