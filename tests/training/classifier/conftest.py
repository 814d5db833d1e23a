import pytest

from figleaf.training.classifier import encoder, learners


@pytest.fixture
def quick_fits(monkeypatch):
    """Shorten MLP training, since the synthetic problems converge in few iterations."""
    monkeypatch.setattr(learners, "MLP_COUNT", 2)
    monkeypatch.setattr(learners, "MLP_SAMPLE_COUNT", 8000)
    monkeypatch.setattr(encoder, "STEP_COUNT", 30)
