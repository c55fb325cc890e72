from tests.study.conftest import judged, trained  # noqa: F401
