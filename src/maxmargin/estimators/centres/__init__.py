"""Models on few centres: fitted as such, or compressed from an exact model."""
