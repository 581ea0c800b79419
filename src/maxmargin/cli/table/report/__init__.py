"""What the commands say of a model: in text, in JSON, or on a page."""
