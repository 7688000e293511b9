"""Stand-ins for machines that the tests don't have."""

from kithara_lite.parallel import machine


def attach_tpus(monkeypatch, folder, chips=4):
    """Show v5e chips, and a Google network card that is no TPU, in a made-up PCI listing."""
    for slot, device in enumerate(["0x0042"] + ["0x0063"] * chips):
        (folder / str(slot)).mkdir(parents=True)
        (folder / str(slot) / "vendor").write_text("0x1ae0\n")
        (folder / str(slot) / "device").write_text(f"{device}\n")
    monkeypatch.setattr(machine, "PCI_DEVICES", folder)
