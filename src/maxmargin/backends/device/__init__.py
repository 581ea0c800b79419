"""The back end on a PyTorch device. Importing it imports PyTorch.

Every tensor of numbers is float64. TF32, autocast and the matmul precision act on narrower types
only, so nothing here reads them, sets them, or can be changed by them.
"""

from maxmargin.backends.device.backend import DeviceBackend
from maxmargin.backends.device.link import Device
from maxmargin.backends.device.rows import DeviceRows

__all__ = ["Device", "DeviceBackend", "DeviceRows"]
