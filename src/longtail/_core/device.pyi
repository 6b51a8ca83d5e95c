"""Which rows are on the device: csrc/bindings/device.cpp."""
