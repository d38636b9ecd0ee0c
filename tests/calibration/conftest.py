import pytest

from guardrail.calibration import calibrate
from tests.calibration.rows import certifying, recorded


@pytest.fixture(scope="session")
def calibration():
    return calibrate(recorded(150), certifying(), max_error=0.2)


@pytest.fixture
def file(calibration, tmp_path):
    calibration.save(tmp_path / "calibration.json")
    return tmp_path / "calibration.json"
