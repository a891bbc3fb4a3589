import numpy as np
import pytest

from tests.integration.generated.compare import compare
from tests.integration.generated.programs import Statement, statements


@pytest.mark.parametrize("start", range(0, 300, 30))
@pytest.mark.sampled(5)
def test_generated_programs(start):
    checked = 0
    for seed in range(start, start + 30):
        try:
            with np.errstate(all="ignore"):
                checked += compare(statements(seed), seed)
        except Exception as error:
            error.add_note(f"python -m tests.integration.generated.compare {seed} {seed + 1}")
            raise
    assert checked > 25


def test_a_wrong_gradient_is_noticed():
    with pytest.raises(AssertionError, match="gradient"):
        compare([Statement("{p} = npgrad.stop_gradient({p})", (0, 0, 0), (0, 0, 0))], 0)
