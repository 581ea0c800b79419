"""Files in and out. Private: the top package exports what is public."""
