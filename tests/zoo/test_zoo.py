import pytest
import torch
from oracle import broken, share

from ioaf_adapters import zoo
from ioaf_adapters.zoo import store
from ioaf_adapters.zoo.__main__ import main


@pytest.mark.parametrize("name", zoo.NAMES)
def test_each_model_classifies_unseen_samples(name, models, device):
    x, y = (part.to(device) for part in zoo.data(name))
    assert share(~broken(models(name), x, y)) > (0.8 if zoo.threat(name)["reject"] else 0.85)


@pytest.mark.parametrize("name", zoo.NAMES)
def test_loading_is_silent_and_independent_of_the_random_stream(name, capsys):
    stream = torch.get_rng_state()
    first = zoo.load(name).state_dict()
    assert torch.equal(stream, torch.get_rng_state())
    assert capsys.readouterr() == ("", "")
    torch.manual_seed(1)
    torch.testing.assert_close(zoo.load(name).state_dict(), first, rtol=0, atol=0)


@pytest.fixture
def weights(tmp_path, monkeypatch):
    """An empty folder that stands in for the package's weights."""
    monkeypatch.setattr(store, "WEIGHTS", tmp_path)
    return tmp_path


@pytest.mark.costly
@pytest.mark.slow
def test_remaking_a_model_also_remakes_those_that_depend_on_it(weights):
    main(["standard"])
    remade = sorted(file.stem for file in weights.iterdir())
    assert remade == ["distilled", "dnr", "standard", "tws"]
    x, y = zoo.mnist("test")
    for name in [*remade, "jpeg"]:
        assert share(~broken(zoo.load(name), x, y)) > 0.8


def test_remaking_is_seeded(weights):
    main(["binary"])
    first = zoo.load("binary").state_dict()
    (weights / "binary.npz").unlink()
    torch.manual_seed(1)
    main(["binary"])
    torch.testing.assert_close(zoo.load("binary").state_dict(), first, rtol=0, atol=0)


def test_nothing_is_remade_if_a_name_is_wrong(weights, capsys):
    with pytest.raises(SystemExit):
        main(["binary", "resnet"])
    assert "no model 'resnet': choose from standard" in capsys.readouterr().err
    assert not list(weights.iterdir())


def test_wrong_names_are_answered_with_the_right_ones():
    with pytest.raises(ValueError, match="choose from standard, adversarial"):
        zoo.load("resnet")
    with pytest.raises(ValueError, match="choose from train, test"):
        zoo.mnist("validation")
