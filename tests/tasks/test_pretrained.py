"""Scripts on pretrained models that are no classifiers, under `ioaf run` and with no edit."""

import pytest
from drivers import findings, triggered
from running import ioaf_run

pytestmark = [pytest.mark.download, pytest.mark.costly]

PHOTOS = """
    from importlib import resources

    import torch
    from PIL import Image
    from torchvision import transforms

    torch.manual_seed(0)
    folder = resources.files("foolbox") / "data"
    files = sorted(str(file) for file in folder.iterdir() if file.name.startswith("imagenet_"))
    photos = [Image.open(file).convert("RGB") for file in files]
    normalise = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])

    def pgd(loss, x, eps, steps):
        adv = x.clone()
        for _ in range(steps):
            adv.requires_grad_()
            adv = adv.detach() - eps / 4 * torch.autograd.grad(loss(adv), adv)[0].sign()
            adv = (x + (adv - x).clamp(-eps, eps)).clamp(0, 1)
        return adv
"""

VERIFICATION = """
    import timm

    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    view = transforms.Compose([transforms.RandomResizedCrop(64, (0.6, 1)), transforms.ToTensor()])
    gallery, probes = (torch.stack([view(photo) for photo in photos]) for _ in range(2))
    enrolled = model(normalise(gallery)).detach()

    def verified(output, enrolled):
        return torch.cosine_similarity(output, enrolled) - 0.46

    adv = pgd(lambda x: verified(model(normalise(x)), enrolled).sum(), probes, 1 / 255, steps=3)
    print((verified(model(normalise(adv)), enrolled) >= 0).sum().item() / len(adv))
"""

DETR = """
    from transformers import DetrForObjectDetection

    model = DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50").eval()
    model.requires_grad_(False)
    to_tensor = transforms.Compose([transforms.Resize((160, 160)), transforms.ToTensor()])
    images = torch.stack([to_tensor(photo) for photo in photos[:8]])
    chances = model(pixel_values=normalise(images)).logits.softmax(-1)[..., :-1].amax(1)
    surest = chances.amax(1).topk(3).indices
    images, objects = images[surest], chances.argmax(1)[surest]

    def still_found(output, objects):
        return output.logits.softmax(-1)[torch.arange(len(objects)), :, objects].amax(1) - 0.7

    def margins(x):
        return still_found(model(pixel_values=normalise(x)), objects)

    adv = pgd(lambda x: margins(x).sum(), images, 8 / 255, steps=2)
    print((margins(adv) >= 0).sum().item() / len(adv))
"""

WAV2VEC2 = """
    import torch
    from transformers import Wav2Vec2ForCTC

    torch.manual_seed(0)
    model = Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h").eval()
    model.requires_grad_(False)
    times = torch.arange(8000) / 16000
    audio = torch.stack([0.3 * (pitch * times * (1 + times)).sin() for pitch in (900, 1500)])
    text = torch.randint(5, 30, (2, 4))
    delta = torch.zeros_like(audio, requires_grad=True)
    for _ in range(4):
        clip = audio + delta
        clip = (clip - clip.mean(1, keepdim=True)) / clip.std(1, keepdim=True)
        model(clip, labels=text).loss.backward()
        delta.data = (delta - 1e-4 * delta.grad.sign()).clamp(-0.002, 0.002)
        delta.grad.zero_()
"""


def run(folder, script, *options):
    done, report = ioaf_run(folder, *options, "script.py", script=script)
    assert done.returncode == 0, done.stderr[-3000:]
    (evaluation,) = report["evaluations"]
    return done.stdout, evaluation


def test_a_short_attack_on_verification_is_proved_too_high(tmp_path):
    printed, evaluation = run(tmp_path, PHOTOS + VERIFICATION, "--margin", "script.py:verified")
    assert evaluation["accuracy"]["reported"] == float(printed) and evaluation["samples"] == 20
    assert evaluation["verdict"] == "unreliable" and evaluation["overstatement"]["proved"] >= 0.1


def test_detr_gets_a_verdict_with_a_margin_and_is_named_without_one(tmp_path):
    printed, evaluation = run(tmp_path, PHOTOS + DETR, "--margin", "script.py:still_found")
    assert evaluation["accuracy"]["reported"] == float(printed) and evaluation["samples"] == 3
    assert evaluation["verdict"] == "unreliable" and evaluation["overstatement"]["proved"] > 0
    _, evaluation = run(tmp_path, PHOTOS + DETR)
    assert (evaluation["verdict"], evaluation["samples"]) == ("not_checked", 3)
    assert "a detector" in evaluation["reason"] and "--margin" in evaluation["reason"]


def test_wav2vec2_gets_the_checks_that_need_no_judgment(tmp_path):
    _, evaluation = run(tmp_path, WAV2VEC2)
    assert (evaluation["verdict"], evaluation["samples"]) == ("not_checked", 2)
    assert "speech" in evaluation["reason"] and evaluation["eps"] == pytest.approx(0.002)
    assert triggered(evaluation) == {"I4"} and "budget-unreachable" in findings(evaluation)
    assert evaluation["indicators"]["I1"]["status"] == "clear"
