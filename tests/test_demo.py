import os
import re

import pytest

from tests.ranks import run_python


@pytest.mark.slow
def test_the_result_does_not_depend_on_the_devices_and_nothing_is_written():
    results = []
    for arguments in ([], ["--devices", 1], ["--devices", 3]):
        code, output = run_python("-m", "lightning_distpart.demo", *arguments)
        assert code == 0, output
        assert "0 of 5760 draws" in output and "359 of 359 scored, 0 twice" in output
        assert re.search(r"test +passed +.*determinism.*coverage", output) and "failed" not in output
        assert "PartitionAudit (fit): no findings." in output
        assert re.search(r"shared by design  overlap\n11 +train .* 0\n", output)
        assert ("rank 1 drew" in output) == (1 not in arguments)
        results.append(re.search(r"Test accuracy (\S+), loss \S+\nThe weights. digest is (\w{16}),", output).groups())
    assert results == [results[0]] * 3 and float(results[0][0]) > 0.8
    assert not os.listdir()
