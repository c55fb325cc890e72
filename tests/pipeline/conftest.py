from tests.analyses.conftest import analyse, lively, plant, read_slowly, small  # noqa: F401
