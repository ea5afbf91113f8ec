from eadrm_dist.core.variables import Flag, Reason, Status
from tests.reference import DOCS, iter_generated_pages


def test_generated_tables_are_current():
    for path, text in iter_generated_pages():
        assert path.read_text() == text, "run: python -m tests.reference"


def test_every_flag_reason_and_status_is_explained():
    hits, results = ((DOCS / page).read_text() for page in ("hits.md", "results.md"))
    assert [name for name in [*(flag.name.lower() for flag in Flag), *Reason] if f"| `{name}` |" not in hits] == []
    assert [status for status in Status if f"| `{status}` |" not in results] == []
