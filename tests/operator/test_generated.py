import tomllib
from pathlib import Path

import pytest

from deltadeck_operator.generate import generated

REPOSITORY = Path(__file__).parents[2]


@pytest.mark.parametrize("path", generated())
def test_each_generated_file_is_current(path):
    advice = "run `python -m deltadeck_operator.generate`"
    assert (REPOSITORY / path).read_text() == generated()[path], advice


def test_the_chart_runs_this_version():
    version = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["version"]
    assert f"appVersion: {version}\n" in (REPOSITORY / "charts/deltadeck/Chart.yaml").read_text()
