import pytest

from trainer.runtime import machine


@pytest.fixture(autouse=True)
def plug_in(monkeypatch, tmp_path):
    """Makes this a machine with no accelerator, in no cluster. Calling it adds a PCI device."""
    for name in ("TF_CONFIG", "SLURM_STEP_NUM_TASKS", "MASTER_PORT", "TPU_NAME", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(machine, "PCI_DEVICES", tmp_path / "pci")
    monkeypatch.setattr(machine, "NVIDIA_FILES", (tmp_path / "nvidiactl",))
    monkeypatch.setattr(machine, "has_tpu_build", lambda: False)

    def plug_in(vendor, device):
        slot = tmp_path / "pci" / device
        slot.mkdir(parents=True)
        (slot / "vendor").write_text(f"{vendor}\n")
        (slot / "device").write_text(f"{device}\n")

    return plug_in


@pytest.fixture
def tpu_build(monkeypatch, plug_in):
    monkeypatch.setattr(machine, "has_tpu_build", lambda: True)
