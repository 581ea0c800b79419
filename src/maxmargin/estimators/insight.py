"""What a fitted kernel machine can tell of itself."""


class Insight:
    pass
