"""A real Jupyter kernel."""

import pytest
from browser import elements
from jupyter_client.manager import start_new_kernel

CELLS = {
    "set-up": """
        import torch, torchattacks, ioaf_adapters as ioaf
        from ioaf_adapters import zoo
        ioaf.patch_all(strict=True)
        ioaf.patch_all(strict=True)
        x, y = (part[:12] for part in zoo.mnist("test"))
        def accuracy(name):
            model = zoo.load(name)
            points = torchattacks.PGD(model, 24 / 255, 6 / 255, 10, random_start=False)(x, y)
            print(f"{(model(points).argmax(1) == y).float().mean():.1%}")
    """,
    "broken": 'ioaf.patch_all(name="Distillation"); accuracy("distilled")',
    "idle": "1 + 1",
    "raising": 'ioaf.patch_all(name="Plain"); accuracy("standard"); 1 / 0',
    "shown": 'accuracy("adversarial"); ioaf.report()',
    "unpatched": 'ioaf.unpatch_all(); accuracy("standard")',
}


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    """For each cell, the kind and content of each of its outputs."""
    folder, found = tmp_path_factory.mktemp("kernel"), {}
    with pytest.MonkeyPatch.context() as environment:
        environment.setenv("IPYTHONDIR", str(folder))
        manager, client = start_new_kernel(cwd=str(folder))
    try:
        for name, code in CELLS.items():
            messages = []
            client.execute_interactive(code, output_hook=messages.append, timeout=300)
            found[name] = [(it["msg_type"], it["content"]) for it in messages]
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    return found


def of_kind(cell, wanted):
    return [content for kind, content in cell if kind == wanted]


@pytest.mark.slow
def test_a_cell_that_ran_an_attack_ends_with_a_summary_of_what_is_new(outputs):
    for name in ("set-up", "idle", "shown", "unpatched"):
        assert not of_kind(outputs[name], "display_data") + of_kind(outputs[name], "error")
    (summary,) = (each["data"] for each in of_kind(outputs["broken"], "display_data"))
    printed = "".join(it["text"] for it in of_kind(outputs["broken"], "stream")).strip()
    tags, words = elements(summary["text/html"])
    for text in (words, summary["text/plain"]):
        assert all(it in text for it in ("Distillation", "PGD-10", f"{printed}*", "unreliable"))
    assert "at In[1]:" in summary["text/plain"] and len(summary["text/plain"].splitlines()) < 16
    assert not any(tag in ("svg", "img") or "open" in attributes for tag, attributes in tags)
    (later,) = (each["data"]["text/plain"] for each in of_kind(outputs["raising"], "display_data"))
    assert "Plain" in later and "Distillation" not in later
    assert [it["ename"] for it in of_kind(outputs["raising"], "error")] == ["ZeroDivisionError"]
    (whole,) = of_kind(outputs["shown"], "execute_result")
    assert "Distillation" in whole["data"]["text/html"]
