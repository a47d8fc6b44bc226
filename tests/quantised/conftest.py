from tests.lora.conftest import offline

__all__ = ["offline"]
