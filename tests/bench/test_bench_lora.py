"""`fused-moe bench --lora`."""

from fused_moe.bench import benchmark, results
from fused_moe.cli import main as cli
from fused_moe.reference import experts as reference

COMMAND = "bench --hidden 64 --width 32 --experts 4 --top-k 2 --shared-width 16 --tokens 6 --peers"
COMMAND += " --device cpu"


def test_it_checks_times_and_records_adapters(tmp_path, capsys):
    file = tmp_path / "results.json"
    assert cli.main([*COMMAND.split(), "--lora", "4", "--lora-slots", "3", "--json", str(file)]) == 0
    lora = results.load(file)[0].cases[0].lora
    assert (lora.rank, lora.slots) == (4, 3)
    assert 0 < lora.error < 0.025
    assert f"3 x LoRA of rank 4 at 6 tokens: {lora.adapted:.1f} us" in capsys.readouterr().out


def test_adapters_that_hang_in_a_worker_never_run_in_the_benchmark(monkeypatch, capsys):
    def precompile(shape, entries, device):
        return {place: "hung" for place, entry in enumerate(entries) if entry.name == "lora"}

    monkeypatch.setattr(benchmark, "precompile", precompile)
    monkeypatch.setenv("FUSED_MOE_BACKEND", "triton")
    assert cli.main(["bench", "tiny", "--tokens", "1", "--peers", "--lora", "4"]) == 1
    assert "no lora at 1 tokens: hung" in capsys.readouterr().out


def test_a_layer_that_ignores_its_adapters_fails(monkeypatch, capsys):
    monkeypatch.setattr(reference, "_adapt", lambda *_: None)
    assert cli.main([*COMMAND.split(), "--lora", "4"]) == 1
    assert "no lora at 6 tokens: WrongOutput" in capsys.readouterr().out
