from tests.training.classifier.conftest import quick_fits

__all__ = ["quick_fits"]
