from tests.analyses.connectivity.conftest import analysed, claim_rows, judged, learned  # noqa: F401
