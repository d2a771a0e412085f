from tests.gpu.fixtures import device, gpu

__all__ = ["device", "gpu"]
