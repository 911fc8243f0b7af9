from tests.support.programs import ROOT, run_python

EXAMPLE = ROOT / "docs" / "examples" / "openai_fleet.py"


def test_three_processes_use_the_token_budget_and_stay_within_it():
    # A busy machine needs a wide margin, and that share of each window goes unused.
    output = run_python(EXAMPLE, "--windows=2", "--window-ms=2000", "--margin-ms=800")
    _, random_429s, _, percent, excess, underestimates = (
        float(line.rpartition(": ")[2]) for line in output.splitlines()
    )
    assert random_429s > 0
    assert percent >= 90 * 2000 / 2800
    assert excess <= underestimates
