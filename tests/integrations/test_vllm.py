import sys

import pytest

from fused_moe.integrations.vllm import SWITCH, register


def test_the_plugin_is_off_unless_asked_for(monkeypatch):
    monkeypatch.setitem(sys.modules, "fused_moe.integrations.vllm.runner", None)  # importing it now raises
    monkeypatch.delenv(SWITCH, raising=False)
    register()
    monkeypatch.setenv(SWITCH, "1")
    with pytest.raises(ImportError):
        register()
    monkeypatch.setenv(SWITCH, "yes")
    with pytest.raises(ValueError, match=SWITCH):
        register()
