"""Images beside their masks or target images."""
