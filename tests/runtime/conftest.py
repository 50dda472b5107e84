import importlib
from unittest import mock

import pytest

from fused_moe.runtime import compat, plans


@pytest.fixture(params=["private", "public"])
def interfaces(request):
    """Runs a test as things are, and again as if torch and Triton had dropped every private name."""
    if request.param == "private":
        yield
        return
    before = dict(vars(compat))
    plans.forget()
    with mock.patch("pkgutil.resolve_name", side_effect=AttributeError):
        importlib.reload(compat)
    with mock.patch.object(compat, "_private", lambda _, fallback=None: fallback):
        yield
    vars(compat).update(before)
    plans.forget()
