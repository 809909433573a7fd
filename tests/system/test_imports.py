import gc

import pytest

from tfcluster.system.imports import lasting_imports


def test_the_collector_rests_during_imports_and_resumes_even_if_one_fails():
    with lasting_imports():
        assert not gc.isenabled()
    with pytest.raises(ImportError), lasting_imports():
        raise ImportError
    assert gc.isenabled()


def test_a_collector_that_was_off_stays_off():
    with lasting_imports():
        with lasting_imports():
            pass
        assert not gc.isenabled()
